//! What a Dockerfile asks for, with every variable expanded.

use crate::Variables;

/// What a stage starts from, or copies from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// An empty filesystem.
    Scratch,
    /// An earlier stage, by its number.
    Stage(usize),
    /// An image, by its reference.
    Image(String),
}

/// One instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The line on which it starts.
    pub line: usize,
    /// As it was written, on one line.
    pub text: String,
    /// What it does.
    pub action: Action,
}

/// What an instruction does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Runs a program.
    #[non_exhaustive]
    Run {
        /// The program and its arguments.
        argv: Vec<String>,
        /// The build's arguments, which are variables for this alone.
        args: Variables,
    },
    /// Copies files.
    Copy(Copy),
    /// Sets variables.
    Env(Variables),
    /// Sets the folder, and makes it.
    Workdir(String),
    /// Sets `USER[:GROUP]`.
    User(String),
    /// Nothing, though its author may expect something: this says what.
    Notice(String),
}

/// A `COPY` or an `ADD`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Copy {
    /// What is copied.
    pub files: Files,
    /// Where to, from the current folder.
    pub destination: String,
    /// `USER[:GROUP]`.
    pub owner: Option<String>,
    /// The permission bits of all of it.
    pub mode: Option<u32>,
}

/// What a [`Copy`](struct@Copy) copies.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Files {
    /// What these [patterns](crate::Pattern) match in the build's context.
    Context(Vec<String>),
    /// The same, with each tar archive unpacked.
    Unpacked(Vec<String>),
    /// What these patterns match in a stage or an image.
    From(Origin, Vec<String>),
    /// A here-document.
    Text {
        /// The file's name, if the destination is a folder.
        name: String,
        /// Its content.
        content: String,
    },
}
