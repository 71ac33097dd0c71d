//! The findings of `doctor`. They are printed line by line as they come, or as one JSON document at the end.
//!
//! A report is meant to be attached to a bug, so it must contain no key, password or environment variable.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use vmm::EngineInfo;

/// The result of a check that passed, with advice if a production host should differ.
pub(super) struct Finding {
    fact: String,
    advice: Option<String>,
}

impl Finding {
    pub(super) fn ok(fact: impl Into<String>) -> Result<Self> {
        Self::new(fact, None)
    }

    pub(super) fn new(fact: impl Into<String>, advice: Option<&str>) -> Result<Self> {
        Ok(Self { fact: fact.into(), advice: advice.map(str::to_owned) })
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Report {
    version: &'static str,
    passed: bool,
    pub(super) engine: Option<EngineInfo>,
    pub(super) disk_export: Option<String>,
    checks: Vec<Check>,
    #[serde(skip)]
    as_json: bool,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    advice: Option<String>,
    seconds: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Note,
    Fail,
}

impl Report {
    pub(super) fn new(as_json: bool) -> Self {
        let version = env!("CARGO_PKG_VERSION");
        Self {
            version,
            passed: true,
            engine: Default::default(),
            disk_export: Default::default(),
            checks: Default::default(),
            as_json,
        }
    }

    pub(super) fn has_passed(&self) -> bool {
        self.passed
    }

    pub(super) fn add(&mut self, name: &'static str, finding: Result<Finding>) {
        self.add_step(name, finding, None, None);
    }

    /// Adds the result of a check or a step. `fix` is the advice to show if `finding` is an error.
    pub(super) fn add_step(
        &mut self,
        name: &'static str,
        finding: Result<Finding>,
        fix: Option<&str>,
        time: Option<Duration>,
    ) {
        let (status, detail, advice) = match finding {
            Ok(Finding { fact, advice: None }) => (Status::Ok, fact, None),
            Ok(Finding { fact, advice }) => (Status::Note, fact, advice),
            Err(error) => (Status::Fail, format!("{error:#}"), fix.map(str::to_owned)),
        };
        self.passed &= status != Status::Fail;
        let check =
            Check { name, status, detail, advice, seconds: time.map(|it| it.as_secs_f64()) };
        if !self.as_json {
            check.print();
        }
        self.checks.push(check);
    }

    pub(super) fn finish(&self) -> Result<()> {
        if self.as_json {
            println!("{}", serde_json::to_string_pretty(self)?);
        }
        Ok(())
    }
}

impl Check {
    fn print(&self) {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Note => "note",
            Status::Fail => "FAIL",
        };
        let time = self.seconds.map(|seconds| format!(" ({seconds:.2} s)")).unwrap_or_default();
        println!("{status:<6}{:<13}{}{time}", self.name, self.detail);
        if let Some(advice) = &self.advice {
            println!("{:19}{advice}", "");
        }
    }
}
