//! The limits on a work's `manifestConfigs`. The agent enforces them, and the API checks them before it stores a work.

use serde::Deserialize;
use serde_json::Value;
use windrose_api::work::{ConditionRuleType, FieldError, IgnoreFields, ManifestConfig};
use windrose_expr::cel::{Compiler, Dialect};

use crate::renderer::field_error;

/// Checks the spec of a work, or the template of a replica set.
///
/// An expression that is merely invalid passes. It fails only its own condition, as under Open Cluster Management.
pub fn check_config_limits(spec: &Value) -> Result<(), FieldError> {
    let mut compiler = Compiler::new(Dialect::Manifest);
    for (index, config) in spec["manifestConfigs"].as_array().into_iter().flatten().enumerate() {
        let at = |field: &str| field_error(format!("manifestConfigs[{index}]{field}"));
        let config = ManifestConfig::deserialize(config).map_err(|error| at("")(error.to_string()))?;
        if let Some(settings) = config.update_strategy.and_then(|strategy| strategy.server_side_apply) {
            IgnoreFields::check_count(&settings.ignore_fields)
                .map_err(at(".updateStrategy.serverSideApply.ignoreFields"))?;
        }
        for rule in &config.condition_rules {
            let tests = rule.cel_expressions.iter().filter(|_| rule.r#type == ConditionRuleType::Cel);
            for source in tests.chain([&rule.message_expression]).filter(|source| !source.is_empty()) {
                drop(compiler.compile(source));
            }
        }
        compiler.check_limit().map_err(|error| at(".conditionRules")(error.to_string()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refused_field(configs: &[Value]) -> Option<String> {
        check_config_limits(&json!({"manifestConfigs": configs})).err().map(|error| error.field)
    }

    #[test]
    fn the_condition_rules_of_all_configs_share_one_limit() {
        let rule = |source: &str, count| {
            json!({"resourceIdentifier": {"resource": "pods", "name": "*"},
                "conditionRules": [{"type": "CEL", "condition": "A", "celExpressions": vec![source; count]}]})
        };
        let large = rule("object.kind.matches('^a+$')", 300);
        assert_eq!(refused_field(&[large.clone(), rule("not CEL", 1)]), None);
        assert_eq!(refused_field(&[large.clone(), large]).unwrap(), "manifestConfigs[1].conditionRules");
    }

    #[test]
    fn ignore_fields_are_counted() {
        let ignoring = |count| {
            let settings = json!({"ignoreFields": [{"jqPathExpressions": vec![".a"; count]}]});
            json!({"resourceIdentifier": {"resource": "pods", "name": "*"},
                "updateStrategy": {"type": "ServerSideApply", "serverSideApply": settings}})
        };
        assert_eq!(refused_field(&[ignoring(64), ignoring(64)]), None);
        assert!(refused_field(&[ignoring(65)]).unwrap().ends_with("ignoreFields"));
    }
}
