//! Messages over a Unix socket. Each connection carries one request, and then one answer.
//!
//! A message is one byte, which brings any descriptors, and then JSON up to the end of the stream.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

/// The longest message is a host's list of certificate authorities.
const MAX_MESSAGE: u64 = 4 << 20;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(2));

/// Sends a message with up to two descriptors, and closes this direction of the stream.
pub async fn send(
    stream: &mut UnixStream,
    message: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let send_descriptors = || {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        Ok(rustix::net::sendmsg(
            &*stream,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::NOSIGNAL,
        )?)
    };
    stream.async_io(Interest::WRITABLE, send_descriptors).await?;
    stream.write_all(&serde_json::to_vec(message)?).await?;
    stream.shutdown().await
}

/// Receives a message, with its descriptors.
pub async fn receive<T: DeserializeOwned>(
    stream: &mut UnixStream,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let receive_descriptors = || {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(
            &*stream,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        Ok(match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
            _ => Vec::new(),
        })
    };
    let descriptors = stream.async_io(Interest::READABLE, receive_descriptors).await?;
    let mut json = Vec::new();
    stream.take(MAX_MESSAGE).read_to_end(&mut json).await?;
    Ok((serde_json::from_slice(&json)?, descriptors))
}

/// Sends a request to a peer that must be root, and returns its answer. The check is needed because a guest's VMM
/// lives in the same namespace, and could listen on a socket's name while that is free.
pub async fn call<T: DeserializeOwned>(
    mut stream: UnixStream,
    request: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<T> {
    if stream.peer_cred()?.uid() != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    send(&mut stream, request, descriptors).await?;
    Ok(receive(&mut stream).await?.0)
}
