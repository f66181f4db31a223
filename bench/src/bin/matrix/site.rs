//! A row's directory, and the namespaces that its commands run in.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use backspin_bench::REPOSITORY;
use backspin_bench::process::{Run, attempt, command_in, run};
use rustix::process::geteuid;
use tempfile::TempDir;

use crate::rows::Row;

/// No network but loopback, and no process or IPC object that outlives the command.
const UNSHARE: [&str; 6] = ["--net", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"];

/// Who the commands run as, when the matrix is started by root.
const NOBODY: &str = "65534";

/// The first process in the namespaces. Its arguments are the command.
const SUPERVISE: &str = r#"
    sh -ec "$CLIENT" > "$STEP.client" 2> "$STEP.client-errors" &
    "$@"
    wait $! || { echo 'the client failed:'; cat "$STEP.client-errors"; exit 1; } >&2"#;

pub struct Site<'a> {
    row: &'a Row,
    directory: PathBuf,
    _temporary: Option<TempDir>,
}

impl<'a> Site<'a> {
    pub fn new(row: &'a Row, backspin: &Path, keep_in: Option<&Path>) -> Result<Self> {
        let (directory, _temporary) = match keep_in {
            Some(parent) => (std::path::absolute(parent.join(row.name))?, None),
            None => {
                let temporary = tempfile::Builder::new().prefix("backspin-matrix-").tempdir()?;
                (temporary.path().into(), Some(temporary))
            }
        };
        fs::create_dir_all(&directory).with_context(|| format!("cannot create {directory:?}"))?;
        let site = Self { row, directory, _temporary };

        // The user may be unable to reach the repository.
        let inputs = ["bench/programs/.", "examples/slow_module.c", "tests/guests/."];
        let inputs = inputs.map(|folder| Path::new(REPOSITORY).join(folder));
        run(site.command("cp").arg("-rpf").args(inputs).arg("."))?;
        run(site.command("cp").arg("-f").arg(backspin).arg("backspin"))?;
        if geteuid().is_root() {
            run(site.command("chown").args(["-R", NOBODY, "."]))?;
        }
        if !site.directory.join("ready").exists() {
            site.shell(&format!("mkdir -p run\n{}\ntouch ready", row.setup))?;
        }
        Ok(site)
    }

    pub fn native(&self) -> Result<Run> {
        self.reset()?;
        self.step("native", self.row.client, self.row.command.split_whitespace())
    }

    pub fn record(&self, options: &[String]) -> Result<Run> {
        self.reset()?;
        let record = ["./backspin", "record", "--wait", "-o", "trace"].into_iter();
        let words = record.chain(options.iter().map(String::as_str));
        self.step("record", self.row.client, words.chain(self.row.command.split_whitespace()))
    }

    pub fn replay(&self) -> Result<Run> {
        self.step("replay", "", ["./backspin", "replay", "-a", "trace"])
    }

    pub fn client_output(&self, step: &str) -> Result<String> {
        Ok(fs::read_to_string(self.directory.join(format!("{step}.client")))?)
    }

    pub fn trace_bytes(&self) -> Result<u64> {
        let files = fs::read_dir(self.directory.join("trace"))?;
        files.map(|file| Ok(file?.metadata()?.len())).sum()
    }

    fn reset(&self) -> Result<()> {
        run(self.command("rm").args(["-rf", "trace", "run"]))?;
        self.shell("mkdir run")
    }

    fn shell(&self, script: &str) -> Result<()> {
        let shell = attempt(self.isolated(false).args(["sh", "-ec", script]))?;
        shell.succeeded().map(drop).context("setup")
    }

    fn step<'w>(
        &self,
        name: &'static str,
        client: &str,
        words: impl IntoIterator<Item = &'w str>,
    ) -> Result<Run> {
        let mut command = self.isolated(self.row.needs_root);
        command.env("STEP", name).env("CLIENT", client).args(["sh", "-ec", SUPERVISE, "sh"]);
        let finished = attempt(command.args(words))?;
        fs::write(self.directory.join(format!("{name}.stdout")), &finished.stdout)?;
        fs::write(self.directory.join(format!("{name}.stderr")), &finished.stderr)?;
        finished.succeeded().context(name)
    }

    /// A command that runs its arguments in new namespaces.
    fn isolated(&self, keep_root: bool) -> Command {
        let mut command = self.command("setpriv");
        command
            .args(["--pdeathsig", "KILL", "env", "--default-signal", "unshare"])
            .args(UNSHARE)
            .env("TMPDIR", self.directory.join("run"));
        let drop_privileges = match (geteuid().is_root(), keep_root) {
            (true, true) => String::new(),
            (true, false) => format!("--reuid {NOBODY} --regid {NOBODY} --clear-groups"),
            (false, _) => {
                command.args(["--map-current-user", "--keep-caps"]);
                "--inh-caps -all --ambient-caps -all".into()
            }
        };
        let enter =
            format!(r#"ip link set lo up; exec setpriv --pdeathsig keep {drop_privileges} "$@""#);
        command.args(["sh", "-ec", &enter, "sh"]);
        command
    }

    fn command(&self, program: &str) -> Command {
        command_in(&self.directory, program)
    }
}
