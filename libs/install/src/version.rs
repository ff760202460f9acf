//! The oldest Kubernetes that a hub and an agent run on.

use k8s_openapi::apimachinery::pkg::version::Info;

use crate::operator::InstallKind;

impl InstallKind {
    /// Refuses a cluster that is too old. A version that cannot be read passes.
    pub fn check_kubernetes(self, info: &Info) -> Result<(), String> {
        let (subject, oldest, feature) = match self {
            Self::Hub => ("a hub", 30, "ValidatingAdmissionPolicy"),
            Self::Agent => ("an agent", 25, "field validation and the validation rules of CRDs"),
        };
        // A provider may append to the number, as in "29+".
        let number = |text: &str| text.trim_end_matches('+').parse::<u32>().ok();
        let emulated = info.emulation_minor.as_deref().and_then(number);
        match emulated.or(number(&info.minor)) {
            Some(minor) if info.major == "1" && minor < oldest => Err(format!(
                "{subject} needs Kubernetes 1.{oldest} or later, for {feature}, and this cluster runs 1.{minor}"
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_side_has_its_oldest_version() {
        for (minor, emulated, expected) in [
            ("30", None, [true, true]),
            ("29+", None, [false, true]),
            ("24", None, [false, false]),
            ("32", Some("29"), [false, true]),
            ("", None, [true, true]),
        ] {
            let emulation_minor = emulated.map(String::from);
            let info = Info { major: "1".into(), minor: minor.into(), emulation_minor, ..Info::default() };
            let passes =
                [InstallKind::Hub, InstallKind::Agent].map(|side| side.check_kubernetes(&info).is_ok());
            assert_eq!(passes, expected, "{minor}");
        }
    }
}
