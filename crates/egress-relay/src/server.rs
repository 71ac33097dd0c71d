//! Asks the server, which may be restarting.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::channel;
use crate::protocol::{QUESTION_SOCKET, Question};

/// How long a question waits for a server.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The questions that may be under way. A guest must not be able to fill the server's backlog with them.
static OPEN_QUESTIONS: Semaphore = Semaphore::const_new(64);

/// An answer, or a sentence that tells the user why there is none.
pub(crate) type Answer<T> = Result<T, String>;

/// Asks until a server answers.
pub(crate) async fn ask<T: DeserializeOwned>(question: Question) -> Answer<T> {
    let keep_asking = async {
        loop {
            match ask_once(&question).await {
                Ok(answer) => return answer,
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    };
    timeout(PATIENCE, keep_asking)
        .await
        .unwrap_or_else(|_| Err("the sandbox's node is down".into()))
}

/// Fails if no server runs.
pub(crate) async fn ask_once<T: DeserializeOwned>(question: &Question) -> io::Result<Answer<T>> {
    let _turn = OPEN_QUESTIONS.acquire().await;
    channel::call(UnixStream::connect(format!("\0{QUESTION_SOCKET}")).await?, question, &[]).await
}

/// Has the server log a refusal that it does not know of, and returns `reason`. While no server runs, the entry is lost.
pub(crate) async fn report(reason: String) -> String {
    let _ = ask_once::<()>(&Question::Report(reason.clone())).await;
    reason
}
