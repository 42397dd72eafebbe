//! The client libraries, each installed outside the checkout.

use std::{path::PathBuf, process::Command};

use strum::{Display, EnumIter};
use tokio::sync::OnceCell;

use super::bash;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
#[strum(serialize_all = "lowercase")]
pub enum Language {
    Python,
    Go,
    Java,
    TypeScript,
}

/// Returns what it prints. Builds take longer than a test may wait, and some share folders.
pub async fn build(script: String) -> String {
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let run = move || {
        let _turn = TURN.lock();
        let output = bash(&script).output().unwrap();
        assert!(
            output.status.success(),
            "{script}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    };
    tokio::task::spawn_blocking(run).await.unwrap()
}

impl Language {
    pub async fn folder(self) -> &'static PathBuf {
        static FOLDERS: [OnceCell<PathBuf>; 4] = [const { OnceCell::const_new() }; 4];
        let install = async || {
            build(format!("tests/clients/install.sh {self}"))
                .await
                .trim()
                .into()
        };
        FOLDERS[self as usize].get_or_init(install).await
    }

    /// `program` is an example, or one of those in `tests/clients`.
    pub async fn command(self, program: &str) -> Command {
        let class = program[..1].to_uppercase() + &program[1..];
        let start = match self {
            Self::Python => format!(".venv/bin/python -u {program}.py"),
            Self::Go => format!("bin/{program}"),
            Self::Java => format!("java -cp 'target/classes:target/dependency/*' {class}"),
            Self::TypeScript => format!("node build/{program}.js"),
        };
        let mut command = bash(&format!(r#"exec {start} "$@""#));
        command.current_dir(self.folder().await);
        command
    }

    /// After SIGTERM. The JVM reports the signal, even after its hooks have run.
    pub fn clean_exit_code(self) -> i32 {
        if self == Self::Java { 143 } else { 0 }
    }
}
