//! The file that a shell sources to reach the sandbox.

/// One `export` a line. A value is quoted only if it must be, so that other programs can read most as is.
pub(super) fn render(variables: &[(&str, String)]) -> String {
    variables.iter().map(|(name, value)| format!("export {name}={}\n", shell_word(value))).collect()
}

/// `text` as one word of a POSIX shell's command line.
pub fn shell_word(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./:".contains(c);
    if !text.is_empty() && text.chars().all(plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_what_was_written() {
        for value in ["127.0.0.1:80", "", "/Ana's files/$HOME/`id`/\"x\"\\\n/é;*"] {
            let script = render(&[("VALUE", value.to_owned())]) + r#"printf %s "$VALUE""#;
            let output = std::process::Command::new("/bin/sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), value);
        }
    }
}
