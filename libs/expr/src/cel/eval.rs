//! Walks a compiled expression, charging for each step.

use super::ast::{Element, Expr, ExprKind, Macro, Operator};
use super::library::Function;
use super::value::Value;
use super::{Variables, operators};
use crate::limits::{MAX_VALUE_DEPTH, Meter};
use crate::{Error, Limit, Result};

/// What a list, a map or a call costs beyond its parts. It pays for the allocations.
const ALLOCATION_COST: usize = 2;

pub(super) fn evaluate(root: &Expr, variables: &Variables<'_>, meter: &mut Meter) -> Result<Value> {
    Evaluator { variables, meter, locals: Vec::new() }.eval(root)
}

struct Evaluator<'a> {
    variables: &'a Variables<'a>,
    meter: &'a mut Meter,
    locals: Vec<Value>,
}

impl Evaluator<'_> {
    fn eval(&mut self, expr: &Expr) -> Result<Value> {
        self.meter.charge(1)?;
        let value = match &*expr.kind {
            ExprKind::Literal(value) => return Ok(value.clone()),
            ExprKind::InputVariable => Ok(self.variables.input.0.clone()),
            ExprKind::ResultVariable => self
                .variables
                .result
                .map(Value::Bool)
                .ok_or_else(|| Error::runtime("only a message has a result")),
            ExprKind::Local(index) => Ok(self.locals[*index].clone()),
            ExprKind::Access { operand, key, optional, .. } => self.access(operand, key, *optional),
            ExprKind::Has { operand, key } => {
                self.access(operand, key, true).map(|field| matches!(field, Value::Optional(Some(_))).into())
            }
            ExprKind::List(items) => self.list(items),
            ExprKind::Map(entries) => self.map(entries),
            ExprKind::Not(operand) => self.test(operand).map(|holds| Value::Bool(!holds)),
            ExprKind::Negate(operand) => self.eval(operand).and_then(|value| operators::negate(&value)),
            ExprKind::Binary(operator, left, right) => self.binary(*operator, left, right),
            ExprKind::Logic { decisive, terms } => self.short_circuit(*decisive, terms, Self::test),
            ExprKind::Conditional { condition, then, otherwise } => {
                self.test(condition).and_then(|holds| self.eval(if holds { then } else { otherwise }))
            }
            ExprKind::Fallback { optional, fallback, unwrap } => self.fallback(optional, fallback, *unwrap),
            ExprKind::Macro { kind, range, filter, body } => self.expand(*kind, range, filter.as_ref(), body),
            ExprKind::Call(function, arguments) => self.call(function, arguments),
        }?;
        if value.depth() > MAX_VALUE_DEPTH { Err(Limit::Depth.into()) } else { Ok(value) }
    }

    fn test(&mut self, expr: &Expr) -> Result<bool> {
        match self.eval(expr)? {
            Value::Bool(holds) => Ok(holds),
            other => Err(expected("a bool", &other)),
        }
    }

    fn optional(&mut self, expr: &Expr) -> Result<Option<Value>> {
        match self.eval(expr)? {
            Value::Optional(inner) => Ok(inner.as_deref().cloned()),
            other => Err(expected("an optional", &other)),
        }
    }

    fn access(&mut self, operand: &Expr, key: &Expr, optional: bool) -> Result<Value> {
        let operand = self.eval(operand)?;
        let key = self.eval(key)?;
        self.meter.charge(key.weight() - 1)?;
        operators::access(&operand, &key, optional)
    }

    fn binary(&mut self, operator: Operator, left: &Expr, right: &Expr) -> Result<Value> {
        let left = self.eval(left)?;
        let right = self.eval(right)?;
        operators::binary(operator, &left, &right, self.meter)
    }

    fn element(&mut self, element: &Element) -> Result<Option<Value>> {
        if element.optional { self.optional(&element.value) } else { self.eval(&element.value).map(Some) }
    }

    fn list(&mut self, elements: &[Element]) -> Result<Value> {
        self.meter.charge(ALLOCATION_COST)?;
        let mut items = Vec::new();
        for element in elements {
            items.extend(self.element(element)?);
        }
        Ok(Value::list(items))
    }

    fn map(&mut self, elements: &[(Expr, Element)]) -> Result<Value> {
        self.meter.charge(ALLOCATION_COST)?;
        let mut entries = Vec::new();
        for (key, element) in elements {
            let key = self.eval(key)?;
            self.meter.charge(key.weight())?;
            entries.extend(self.element(element)?.map(|value| (key, value)));
        }
        Value::map(entries)
    }

    fn fallback(&mut self, optional: &Expr, fallback: &Expr, unwrap: bool) -> Result<Value> {
        match (self.optional(optional)?, unwrap) {
            (Some(value), true) => Ok(value),
            (Some(value), false) => Ok(Value::optional(Some(value))),
            (None, true) => self.eval(fallback),
            (None, false) => self.optional(fallback).map(Value::optional),
        }
    }

    fn call(&mut self, function: &'static Function, arguments: &[Expr]) -> Result<Value> {
        self.meter.charge(ALLOCATION_COST)?;
        let mut values = Vec::with_capacity(arguments.len());
        for argument in arguments {
            values.push(self.eval(argument)?);
        }
        function.call(&values, self.variables, self.meter)
    }

    /// CEL's logic: one decisive answer settles it, even if others were errors. Only a limit ends it sooner.
    fn short_circuit<T>(
        &mut self,
        decisive: bool,
        cases: impl IntoIterator<Item = T>,
        test: impl Fn(&mut Self, T) -> Result<bool>,
    ) -> Result<Value> {
        let mut outcome = Ok(Value::Bool(!decisive));
        for case in cases {
            match test(self, case) {
                Ok(answer) if answer == decisive => return Ok(Value::Bool(decisive)),
                Ok(_) => {}
                Err(limit @ Error::Limit(_)) => return Err(limit),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    fn expand(&mut self, kind: Macro, range: &Expr, filter: Option<&Expr>, body: &Expr) -> Result<Value> {
        match (kind, self.eval(range)?) {
            (Macro::OptMap | Macro::OptFlatMap, Value::Optional(None)) => Ok(Value::Optional(None)),
            (Macro::OptMap, Value::Optional(Some(inner))) => {
                self.with_local(&inner, body, Self::eval).map(|value| Value::optional(Some(value)))
            }
            (Macro::OptFlatMap, Value::Optional(Some(inner))) => {
                self.with_local(&inner, body, Self::optional).map(Value::optional)
            }
            (Macro::OptMap | Macro::OptFlatMap, other) => Err(expected("an optional", &other)),
            (_, Value::List(items)) => self.iterate(kind, &mut items.iter(), filter, body),
            (_, Value::Map(entries)) => {
                self.iterate(kind, &mut entries.iter().map(|(key, _)| key), filter, body)
            }
            (_, other) => Err(expected("a list or a map", &other)),
        }
    }

    fn iterate(
        &mut self,
        kind: Macro,
        items: &mut dyn Iterator<Item = &Value>,
        filter: Option<&Expr>,
        body: &Expr,
    ) -> Result<Value> {
        if let Macro::All | Macro::Exists = kind {
            return self.short_circuit(kind == Macro::Exists, items, |this, item| {
                this.with_local(item, body, Self::test)
            });
        }
        self.meter.charge(ALLOCATION_COST)?;
        let (filter, transform) = if kind == Macro::Map { (filter, Some(body)) } else { (Some(body), None) };
        let mut kept = Vec::new();
        for item in items {
            if filter.map_or(Ok(true), |filter| self.with_local(item, filter, Self::test))? {
                kept.push(
                    transform
                        .map_or_else(|| Ok(item.clone()), |body| self.with_local(item, body, Self::eval))?,
                );
            }
        }
        Ok(if kind == Macro::ExistsOne { Value::Bool(kept.len() == 1) } else { Value::list(kept) })
    }

    /// Runs `body` with a macro's variable set to `item`.
    fn with_local<T>(
        &mut self,
        item: &Value,
        body: &Expr,
        run: fn(&mut Self, &Expr) -> Result<T>,
    ) -> Result<T> {
        self.locals.push(item.clone());
        let outcome = run(self, body);
        self.locals.pop();
        outcome
    }
}

fn expected(wanted: &str, found: &Value) -> Error {
    Error::Runtime(format!("expected {wanted}, found {}", found.type_name()))
}
