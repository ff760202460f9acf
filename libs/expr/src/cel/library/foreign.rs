//! IP addresses, CIDRs, versions and named formats, which `kube-cel` implements.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, LazyLock};

use kube_cel::KubeCelExt;
use kube_cel::cel::common::ast::{CallExpr, Expr};
use kube_cel::cel::objects::{Opaque, OptionalValue};
use kube_cel::cel::{self, Context, ExecutionError, IdedExpr};

use super::{ANY, BOOL, Call, Function, INT, OPTIONAL, Style, function, method};
use crate::Result;
use crate::cel::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    function("ip", 1..=1, ANY, delegate),
    function("isIP", 1..=1, BOOL, delegate),
    function("ip.isCanonical", 1..=1, BOOL, delegate),
    method("family", 0..=0, INT, delegate),
    method("isUnspecified", 0..=0, BOOL, delegate),
    method("isLoopback", 0..=0, BOOL, delegate),
    method("isLinkLocalMulticast", 0..=0, BOOL, delegate),
    method("isLinkLocalUnicast", 0..=0, BOOL, delegate),
    method("isGlobalUnicast", 0..=0, BOOL, delegate),
    function("cidr", 1..=1, ANY, delegate),
    function("isCIDR", 1..=1, BOOL, delegate),
    method("containsIP", 1..=1, BOOL, delegate),
    method("containsCIDR", 1..=1, BOOL, delegate),
    method("ip", 0..=0, ANY, delegate),
    method("masked", 0..=0, ANY, delegate),
    method("prefixLength", 0..=0, INT, delegate),
    function("semver", 1..=2, Some("kubernetes.Semver"), semver),
    function("isSemver", 1..=2, BOOL, delegate),
    method("major", 0..=0, INT, delegate),
    method("minor", 0..=0, INT, delegate),
    method("patch", 0..=0, INT, delegate),
    function("format.named", 1..=1, OPTIONAL, |call| {
        // `kube-cel` answers with the format or null, and Kubernetes with an optional.
        Ok(Value::optional(Some(delegate(call)?).filter(|format| !matches!(format, Value::Null))))
    }),
    function("format.dns1035Label", 0..=0, ANY, delegate),
    function("format.dns1035LabelPrefix", 0..=0, ANY, delegate),
    function("format.dns1123Label", 0..=0, ANY, delegate),
    function("format.dns1123LabelPrefix", 0..=0, ANY, delegate),
    function("format.dns1123Subdomain", 0..=0, ANY, delegate),
    function("format.dns1123SubdomainPrefix", 0..=0, ANY, delegate),
    function("format.qualifiedName", 0..=0, ANY, delegate),
    function("format.labelValue", 0..=0, ANY, delegate),
    function("format.uri", 0..=0, ANY, delegate),
    function("format.uuid", 0..=0, ANY, delegate),
    function("format.byte", 0..=0, ANY, delegate),
    function("format.date", 0..=0, ANY, delegate),
    function("format.datetime", 0..=0, ANY, delegate),
    method("validate", 1..=1, OPTIONAL, delegate),
];

const TYPES: [&str; 4] = ["kubernetes.Format", "kubernetes.Semver", "net.CIDR", "net.IP"];
/// The cost of a call into `kube-cel`, and of each unit of an argument's weight there.
const CALL_COST: usize = 16;

static LIBRARY: LazyLock<Context<'static>> = LazyLock::new(|| Context::empty().with_all());

/// A value of one of `kube-cel`'s types.
#[derive(Debug)]
pub(in crate::cel) struct Foreign {
    value: cel::Value,
    type_name: &'static str,
    /// The weight of the arguments that the value was made from.
    weight: usize,
}

impl Foreign {
    pub(in crate::cel) fn type_name(&self) -> &'static str {
        self.type_name
    }

    pub(in crate::cel) fn weight(&self) -> usize {
        self.weight
    }

    pub(in crate::cel) fn equals(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

/// Calls `kube-cel`'s function of the same name.
pub(super) fn delegate(call: &mut Call<'_>) -> Result<Value> {
    invoke(call, call.arguments)
}

/// Build metadata has no part in a version's order, but `kube-cel` compares it. So it is checked, then cut off.
fn semver(call: &mut Call<'_>) -> Result<Value> {
    let version = delegate(call)?;
    let Some((bare, _)) = call.string(0)?.split_once('+') else { return Ok(version) };
    let mut arguments = call.arguments.to_vec();
    arguments[0] = bare.into();
    invoke(call, &arguments)
}

fn invoke(call: &mut Call<'_>, arguments: &[Value]) -> Result<Value> {
    let mut scope = LIBRARY.new_inner_scope();
    let mut args = Vec::new();
    let weight = arguments.iter().map(Value::weight).fold(1, usize::saturating_add);
    call.meter.charge(weight.saturating_mul(CALL_COST))?;
    for (name, argument) in ["a", "b"].into_iter().zip(arguments) {
        scope.add_variable_from_value(name, export(argument).ok_or_else(|| call.mismatch())?);
        args.push(IdedExpr { id: 0, expr: Expr::Ident(name.into()) });
    }
    let target = (call.function.style == Style::Method).then(|| Box::new(args.remove(0)));
    let expr =
        IdedExpr { id: 0, expr: Expr::Call(CallExpr { func_name: call.function.name.into(), target, args }) };
    // The crate makes no promise not to panic. Its messages quote the argument, so they are not passed on.
    match panic::catch_unwind(AssertUnwindSafe(|| scope.resolve(&expr))) {
        Ok(Ok(result)) => import(&result, weight).ok_or_else(|| call.mismatch()),
        Ok(Err(ExecutionError::UnexpectedType { .. })) => Err(call.mismatch()),
        _ => Err(call.error("an argument is malformed or of the wrong type")),
    }
}

fn export(value: &Value) -> Option<cel::Value> {
    match value {
        Value::Bool(value) => Some(cel::Value::Bool(*value)),
        Value::String(text) => Some(cel::Value::String(Arc::new(text.to_string()))),
        Value::Foreign(foreign) => Some(foreign.value.clone()),
        _ => None,
    }
}

fn import(value: &cel::Value, weight: usize) -> Option<Value> {
    match value {
        cel::Value::Null => Some(Value::Null),
        cel::Value::Bool(value) => Some(Value::Bool(*value)),
        cel::Value::Int(number) => Some(Value::Int(*number)),
        cel::Value::String(text) => Some(text.as_str().into()),
        cel::Value::List(items) => {
            items.iter().map(|item| import(item, weight)).collect::<Option<_>>().map(Value::list)
        }
        cel::Value::Opaque(opaque) => import_opaque(opaque, weight),
        _ => None,
    }
}

fn import_opaque(opaque: &Arc<dyn Opaque>, weight: usize) -> Option<Value> {
    match opaque.downcast_ref::<OptionalValue>().map(OptionalValue::value) {
        Some(None) => Some(Value::Optional(None)),
        Some(Some(inner)) => Some(Value::optional(Some(import(inner, weight)?))),
        None => {
            let type_name = TYPES.into_iter().find(|&name| name == opaque.runtime_type_name())?;
            Some(Value::Foreign(Arc::new(Foreign {
                value: cel::Value::Opaque(opaque.clone()),
                type_name,
                weight,
            })))
        }
    }
}
