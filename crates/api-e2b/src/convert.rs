//! Conversions between the API's types and the node's.

pub(crate) mod commands;
pub(crate) mod network;
pub(crate) mod recipe;
pub(crate) mod requests;
pub(crate) mod responses;
pub(crate) mod templates;
pub(crate) mod volumes;
