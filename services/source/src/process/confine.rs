//! Confines a program by Landlock and seccomp, which need no privileges, and so work in any pod.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use landlock::{
    ABI, Access, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    path_beneath_rules,
};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tokio::process::{Child, Command};
use tokio::runtime::Handle;

const MAX_MEMORY_BYTES: u64 = 1 << 30;
/// Go maps its heap over addresses that it has reserved, and so one allocation of any size gets past the limit on
/// memory. This leaves room for the 1.3 GiB that it reserves when it starts.
const MAX_ADDRESS_SPACE_BYTES: u64 = 5 << 29;
/// Git stores a fetch as one file, so this limits a repository too.
const MAX_FILE_BYTES: u64 = 512 << 20;
/// What a dynamically linked program needs to start. Those that do not exist are left out.
const LOADERS: [&str; 2] = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"];
const LIBRARIES: [&str; 3] = ["/lib", "/lib64", "/usr/lib"];

/// Both restrictions hold for one thread and the processes that it starts, and cannot be lifted. So a thread is made
/// for nothing but starting the program.
pub(super) fn spawn(command: &mut Command, readable: &Path) -> Result<Child> {
    let runtime = Handle::current();
    let spawn = || {
        let _entered = runtime.enter();
        restrict_files(Path::new(command.as_std().get_program()), readable)?;
        refuse_sockets().context("applying a seccomp filter")?;
        let child = command.spawn()?;
        limit(&child, Resource::As, MAX_ADDRESS_SPACE_BYTES);
        Ok(child)
    };
    std::thread::scope(|scope| scope.spawn(spawn).join()).map_err(|_| anyhow!("its thread has panicked"))?
}

/// The processes that it starts inherit the limits.
pub(super) fn limit_resources(child: &Child) {
    limit(child, Resource::Data, MAX_MEMORY_BYTES);
    limit(child, Resource::Fsize, MAX_FILE_BYTES);
    limit(child, Resource::Core, 0);
}

fn limit(child: &Child, resource: Resource, amount: u64) {
    if let Some(process) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
        // This fails only if the process has ended, or has a lower limit.
        let _ = prlimit(Some(process), resource, Rlimit { current: Some(amount), maximum: Some(amount) });
    }
}

fn restrict_files(program: &Path, readable: &Path) -> Result<()> {
    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V5))?
        .create()?
        .add_rule(PathBeneath::new(PathFd::new(program)?, AccessFs::Execute | AccessFs::ReadFile))?
        .add_rule(PathBeneath::new(PathFd::new(readable)?, AccessFs::ReadDir | AccessFs::ReadFile))?
        .add_rules(path_beneath_rules(LOADERS, AccessFs::Execute | AccessFs::ReadFile))?
        .add_rules(path_beneath_rules(LIBRARIES, AccessFs::ReadFile))?
        .restrict_self()?;
    ensure!(
        status.ruleset != RulesetStatus::NotEnforced,
        "this node's kernel has no Landlock to confine it with"
    );
    Ok(())
}

fn refuse_sockets() -> Result<()> {
    // io_uring can open a socket too.
    let refused = BTreeMap::from([libc::SYS_socket, libc::SYS_io_uring_setup].map(|call| (call, Vec::new())));
    let refusal = SeccompAction::Errno(libc::EACCES.cast_unsigned());
    let filter =
        SeccompFilter::new(refused, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
