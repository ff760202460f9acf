//! An executable, and what it needs in order to run.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use elf::endian::AnyEndian;
use elf::{ElfBytes, abi};

/// Before 2.34, glibc loads these only when it first resolves a name, so `ldd` does not list them.
const RESOLVERS: [&str; 3] = ["libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2"];

pub(crate) struct Program {
    pub bytes: Vec<u8>,
    /// As OCI spells it.
    pub architecture: &'static str,
    /// The shared libraries, including the loader. Empty for a static program.
    pub libraries: BTreeSet<PathBuf>,
}

impl Program {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = crate::read(path)?;
        let not_a_program = || format!("{} is not a Linux executable", path.display());
        let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).with_context(not_a_program)?;
        let segments = elf.segments().with_context(not_a_program)?;
        let architecture = match elf.ehdr.e_machine {
            abi::EM_X86_64 => "amd64",
            abi::EM_AARCH64 => "arm64",
            _ => bail!("{} is for neither x86-64 nor 64-bit Arm", path.display()),
        };
        let mut libraries = BTreeSet::new();
        if segments.iter().any(|segment| segment.p_type == abi::PT_INTERP) {
            libraries = libraries_of(path)
                .with_context(|| format!("cannot find the libraries of {} here", path.display()))?;
        }
        Ok(Self { bytes, architecture, libraries })
    }

    /// The libraries' folders. The image has no `ld.so.cache` to name them.
    pub(crate) fn library_path(&self) -> Option<String> {
        let folders = self.libraries.iter().filter_map(|library| library.parent()?.to_str());
        let folders = Vec::from_iter(folders.collect::<BTreeSet<_>>());
        (!folders.is_empty()).then(|| folders.join(":"))
    }
}

fn libraries_of(program: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut ldd = Command::new("ldd");
    ldd.arg(std::path::absolute(program)?).env("LC_ALL", "C").env_remove("LD_PRELOAD");
    let output = ldd.output().context("cannot run ldd")?;
    ensure!(output.status.success(), "ldd says: {}", String::from_utf8_lossy(&output.stderr).trim());
    let mut libraries = parse_ldd(&String::from_utf8_lossy(&output.stdout))?;
    if let Some(libc) = libraries.iter().find(|library| library.ends_with("libc.so.6")).cloned() {
        libraries.extend(RESOLVERS.iter().map(|name| libc.with_file_name(name)).filter(|path| path.exists()));
    }
    Ok(libraries)
}

/// Reads lines of `NAME => PATH (ADDRESS)`, and the loader's `PATH (ADDRESS)`.
pub(crate) fn parse_ldd(listing: &str) -> Result<BTreeSet<PathBuf>> {
    let mut libraries = BTreeSet::new();
    for line in listing.lines().map(str::trim) {
        let line = line.rsplit_once(" (0x").map_or(line, |(line, _address)| line);
        let (name, path) = line.split_once(" => ").unwrap_or((line, line));
        ensure!(path != "not found", "{name} is missing");
        // The loader must be where the program names it, even if that is a link.
        libraries
            .extend([name, path].into_iter().find(|candidate| candidate.starts_with('/')).map(PathBuf::from));
    }
    Ok(libraries)
}
