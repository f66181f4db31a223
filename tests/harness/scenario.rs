//! The usual test: record a command on both paths, replay it, and compare.

use super::{Finished, Run, Sandbox};

/// The options of `record` that choose the fast path, and the slow one.
pub const PATHS: [&[&str]; 2] = [&[], &["-n"]];

type Preparation = Box<dyn Fn(&Sandbox)>;

/// A command, and what it needs around it. Every run of it gets a new sandbox.
pub struct Scenario {
    command: Vec<String>,
    preparations: Vec<Preparation>,
    status: i32,
}

impl Scenario {
    pub fn command(command: &[&str]) -> Self {
        let command = command.iter().map(|&word| word.into()).collect();
        Self { command, preparations: Vec::new(), status: 0 }
    }

    pub fn shell(script: &str) -> Self {
        Self::command(&["sh", "-ec", script])
    }

    /// The program `guests/NAME.c`.
    pub fn guest(name: &'static str) -> Self {
        Self::guest_built_by("cc", name, &[])
    }

    pub fn guest_built_by(
        compiler: &'static str,
        name: &'static str,
        flags: &'static [&str],
    ) -> Self {
        Self::command(&[&format!("./{name}")])
            .after(move |sandbox| sandbox.add_guest_built_by(compiler, name, flags))
    }

    pub fn argument(mut self, argument: &str) -> Self {
        self.command.push(argument.into());
        self
    }

    /// Adds a step that is not recorded.
    pub fn after(mut self, preparation: impl Fn(&Sandbox) + 'static) -> Self {
        self.preparations.push(Box::new(preparation));
        self
    }

    pub fn after_shell(self, script: &'static str) -> Self {
        self.after(move |sandbox| drop(sandbox.shell(script)))
    }

    /// Expects this status in place of zero.
    pub fn exiting_with(self, status: i32) -> Self {
        Self { status, ..self }
    }

    /// For a command that prints the same on every run: natively, recorded and replayed.
    #[track_caller]
    pub fn matches_native(&self) {
        let sandbox = self.prepare();
        let native = sandbox.command(&self.command[0]).args(&self.command[1..]).run();
        let native = native.exits_with(self.status);
        for recorded in self.replays() {
            assert_eq!(recorded.signal, native.signal, "{recorded}");
            recorded.prints_the_same_as(&native);
        }
    }

    /// Checks that each path's replay prints what its recording did, and returns the recordings.
    #[track_caller]
    pub fn replays(&self) -> [Finished; 2] {
        let command: Vec<_> = self.command.iter().map(String::as_str).collect();
        PATHS.map(|options| {
            let sandbox = self.prepare();
            let recorded = sandbox.record(options, &command).exits_with(self.status);
            assert!(!recorded.stdout.is_empty(), "there is nothing to compare: {recorded}");
            sandbox.replay().succeeds().prints_the_same_as(&recorded);
            recorded
        })
    }

    fn prepare(&self) -> Sandbox {
        let sandbox = Sandbox::new();
        self.preparations.iter().for_each(|preparation| preparation(&sandbox));
        sandbox
    }
}
