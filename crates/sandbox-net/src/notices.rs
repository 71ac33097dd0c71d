//! What a guest's user should be told about its network, above all what was refused.

use std::collections::HashSet;
use std::sync::Mutex;

use tokio::sync::Notify;

/// Under each policy, only so many different refusals are reported.
const MAX_REFUSALS: usize = 200;
const MAX_TEXT_BYTES: usize = 600;

/// Something that has happened in a guest's network.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Notice {
    /// A lookup, a connection or a request was refused. The text says which, and why. Parts of it are the guest's.
    Refused(String),
    /// The relay has died, and with it the connections that it carried.
    RelayCrashed,
}

/// The notices that nobody has taken yet.
#[derive(Debug, Default)]
pub(crate) struct Notices {
    state: Mutex<State>,
    added: Notify,
}

#[derive(Debug, Default)]
struct State {
    waiting: Vec<Notice>,
    reported: HashSet<String>,
}

impl Notices {
    /// Reports a refusal, unless the same one has been reported under this policy. Returns `reason`.
    pub(crate) fn refuse(&self, mut reason: String) -> String {
        reason.truncate(reason.floor_char_boundary(MAX_TEXT_BYTES));
        let mut state = self.lock();
        if state.reported.len() < MAX_REFUSALS && state.reported.insert(reason.clone()) {
            state.waiting.push(Notice::Refused(reason.clone()));
            if state.reported.len() == MAX_REFUSALS {
                state.waiting.push(Notice::Refused(format!(
                    "after {MAX_REFUSALS} different refusals, no more are logged"
                )));
            }
            self.added.notify_one();
        }
        reason
    }

    pub(crate) fn note_crash(&self) {
        self.lock().waiting.push(Notice::RelayCrashed);
        self.added.notify_one();
    }

    /// Has each refusal reported once more, as a new policy needs.
    pub(crate) fn begin_anew(&self) {
        self.lock().reported.clear();
    }

    /// Waits until there are notices, and takes them all.
    pub(crate) async fn take(&self) -> Vec<Notice> {
        loop {
            let taken = std::mem::take(&mut self.lock().waiting);
            if !taken.is_empty() {
                return taken;
            }
            self.added.notified().await;
        }
    }

    fn lock(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
