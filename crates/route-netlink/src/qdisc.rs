//! The queueing disciplines of a link: how its outgoing packets wait.

use std::io;

use netlink_packet_core::{DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};

use crate::routing::{CREATE, Routing};

// The library has no types for the token bucket filter. These are from the kernel's `pkt_sched.h`.
const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_BURST: u16 = 6;
const TC_LINKLAYER_ETHERNET: u8 = 1;

/// The lower limit for a burst, in bytes. The largest packet that segmentation offload makes has to fit in a burst.
const SMALLEST_BURST: u32 = 128 << 10;

impl Routing {
    /// Makes the link's outgoing packets go straight to its driver, without a queue.
    pub fn set_noqueue(&self, link: u32) -> io::Result<()> {
        self.apply(root_qdisc(link, vec![TcAttribute::Kind("noqueue".into())]), CREATE)
    }

    /// Limits what a link sends to `rate` bytes a second. A burst may be a tenth of `rate` or 128 KiB, whichever
    /// is more.
    pub fn set_rate(&self, link: u32, rate: u32) -> io::Result<()> {
        let burst = (rate / 10).max(SMALLEST_BURST);
        // A `tc_tbf_qopt`, in words of four bytes: a `tc_ratespec`, another for the peak, and the queue's length.
        let mut parameters = [[0; 4]; 9];
        parameters[0][1] = TC_LINKLAYER_ETHERNET;
        parameters[2] = rate.to_ne_bytes();
        parameters[6] = (2 * burst).to_ne_bytes();
        let options = vec![
            TcOption::Other(DefaultNla::new(TCA_TBF_PARMS, parameters.concat())),
            TcOption::Other(DefaultNla::new(TCA_TBF_BURST, burst.to_ne_bytes().into())),
        ];
        let attributes = vec![TcAttribute::Kind("tbf".into()), TcAttribute::Options(options)];
        self.apply(root_qdisc(link, attributes), NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE)
    }
}

fn root_qdisc(link: u32, attributes: Vec<TcAttribute>) -> RouteNetlinkMessage {
    let mut message = TcMessage::with_index(link.cast_signed());
    message.header.parent = TcHandle::ROOT;
    message.attributes = attributes;
    RouteNetlinkMessage::NewQueueDiscipline(message)
}
