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

/// One step of a build. An instruction can result in none, one or several.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The line on which the instruction starts.
    pub line: usize,
    /// The instruction as it was written, joined into one line.
    pub text: String,
    /// What the step does.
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
        /// The build arguments, which are environment variables for this command only.
        args: Variables,
    },
    /// Copies files.
    Copy(Copy),
    /// Sets environment variables.
    Env(Variables),
    /// Sets the working directory, and creates it.
    Workdir(String),
    /// Sets the user for later steps, as `USER[:GROUP]`.
    User(String),
    /// Does nothing, although the Dockerfile's author may expect an effect. The text explains that to the user.
    Notice(String),
}

/// A `COPY` or an `ADD`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Copy {
    /// What is copied.
    pub files: Files,
    /// The destination. A relative path starts at the working directory.
    pub destination: String,
    /// The owner of the copies, as `USER[:GROUP]`.
    pub owner: Option<String>,
    /// The permission bits for everything that is copied.
    pub mode: Option<u32>,
}

/// What a [`Copy`](struct@Copy) copies.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Files {
    /// What these [patterns](crate::Pattern) match in the build's context.
    Context(Vec<String>),
    /// Like `Context`, but each tar archive is unpacked, as `ADD` does.
    Unpacked(Vec<String>),
    /// What these patterns match in a stage or an image.
    From(Origin, Vec<String>),
    /// A here-document.
    Text {
        /// The file's name, if the destination is a folder.
        name: String,
        /// The file's content.
        content: String,
    },
}
