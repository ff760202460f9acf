//! Runs a filter, charging for each step and each output.
//!
//! Outputs are collected eagerly. To keep jq's meaning, those made before an error still go downstream, and
//! the error is raised after them.

use serde_json::{Map, Value};

use super::item::{Item, charge_size, copy};
use super::{Access, Filter, operators};
use crate::json::{type_name, whole_part};
use crate::limits::Meter;
use crate::{Error, Result};

type Items<'a> = Vec<Item<'a>>;

pub(super) fn evaluate<'a>(filter: &Filter, object: &'a Value, meter: &mut Meter) -> Result<Items<'a>> {
    let mut output = Vec::new();
    Evaluator { meter, variables: Vec::new() }.run(filter, &Item::Part(object), &mut output)?;
    Ok(output)
}

struct Evaluator<'a, 'm> {
    meter: &'m mut Meter,
    variables: Items<'a>,
}

impl<'a> Evaluator<'a, '_> {
    fn run(&mut self, filter: &Filter, input: &Item<'a>, output: &mut Items<'a>) -> Result<()> {
        self.meter.charge(1)?;
        match filter {
            Filter::Identity => self.emit(input.clone(), output),
            Filter::Literal(value) => self.emit(Item::Computed(value.clone()), output),
            Filter::Variable(index) => self.emit(self.variables[*index].clone(), output),
            Filter::Comma(parts) => parts.iter().try_for_each(|part| self.run(part, input, output)),
            Filter::Pipe(parts) => {
                self.for_each(&parts[0], input, &mut |this, item| this.run(&parts[1], &item, output))
            }
            Filter::Bind(parts) => self.for_each(&parts[0], input, &mut |this, item| {
                this.variables.push(item);
                let outcome = this.run(&parts[1], input, output);
                this.variables.pop();
                outcome
            }),
            Filter::Access { target, access, subscripts, optional } => {
                self.for_each(target, input, &mut |this, target| {
                    this.for_all(subscripts, input, &mut |this, keys| match this
                        .access(&target, *access, keys, output)
                    {
                        Err(Error::Runtime(_)) if *optional => Ok(()),
                        outcome => outcome,
                    })
                })
            }
            Filter::Collect(source) => self.collect(source, input, output),
            Filter::Object(parts) => self.compute(parts, input, output, &|parts, meter| object(parts, meter)),
            Filter::If(parts) => self.for_each(&parts[0], input, &mut |this, condition| {
                this.run(&parts[if condition.is_true() { 1 } else { 2 }], input, output)
            }),
            Filter::Alternative(parts) => self.alternative(parts, input, output),
            Filter::Try(parts) => match self.run(&parts[0], input, output) {
                Err(Error::Runtime(message)) => {
                    self.meter.charge_text(message.len())?;
                    self.run(&parts[1], &Item::computed(message), output)
                }
                outcome => outcome,
            },
            Filter::Recurse(step) => self.recurse(step, input, output),
            Filter::Limit(parts) => self
                .for_each(&parts[0], input, &mut |this, count| this.limit(&count, &parts[1], input, output)),
            Filter::Last(source) => self
                .outputs_of(source, input)
                .and_then(|(mut items, outcome)| outcome.map(|()| output.extend(items.pop()))),
            Filter::Range(bounds) => {
                self.for_all(bounds, input, &mut |this, bounds| this.range(bounds, output))
            }
            Filter::Math(operator, sides) => self.compute(sides, input, output, &|sides, meter| {
                operators::math(*operator, &sides[0], &sides[1], meter)
            }),
            Filter::Compare(operator, sides) => self.compute(sides, input, output, &|sides, meter| {
                operators::compare(*operator, &sides[0], &sides[1], meter).map(Value::Bool)
            }),
            Filter::Test(pattern) => self.compute(&[], input, output, &|_, meter| {
                pattern.is_match(super::builtins::text(input)?, meter).map(Value::Bool)
            }),
            Filter::Call(builtin, arguments) => {
                self.compute(arguments, input, output, &|arguments, meter| builtin(input, arguments, meter))
            }
        }
    }

    fn emit(&mut self, item: Item<'a>, output: &mut Items<'a>) -> Result<()> {
        self.meter.charge(1).map(|()| output.push(item))
    }

    /// A filter's outputs, and the error that followed them. A limit is raised at once.
    fn outputs_of(&mut self, filter: &Filter, input: &Item<'a>) -> Result<(Items<'a>, Result<()>)> {
        let mut items = Vec::new();
        match self.run(filter, input, &mut items) {
            Err(limit @ Error::Limit(_)) => Err(limit),
            outcome => Ok((items, outcome)),
        }
    }

    fn for_each(
        &mut self,
        filter: &Filter,
        input: &Item<'a>,
        then: &mut dyn FnMut(&mut Self, Item<'a>) -> Result<()>,
    ) -> Result<()> {
        let (items, outcome) = self.outputs_of(filter, input)?;
        for item in items {
            then(self, item)?;
        }
        outcome
    }

    /// Calls `then` for each way to pick one output of every filter. The first filter varies fastest.
    fn for_all(
        &mut self,
        filters: &[Filter],
        input: &Item<'a>,
        then: &mut dyn FnMut(&mut Self, &[Item<'a>]) -> Result<()>,
    ) -> Result<()> {
        let mut choices = Vec::new();
        let mut failure = Ok(());
        for filter in filters {
            let (items, outcome) = self.outputs_of(filter, input)?;
            choices.push(items);
            failure = failure.and(outcome);
        }
        for mut combination in 0..choices.iter().map(Vec::len).fold(1, usize::saturating_mul) {
            self.meter.charge(1 + choices.len())?;
            let mut picked = Vec::with_capacity(choices.len());
            for items in &choices {
                picked.push(items[combination % items.len()].clone());
                combination /= items.len();
            }
            then(self, &picked)?;
        }
        failure
    }

    fn compute(
        &mut self,
        arguments: &[Filter],
        input: &Item<'a>,
        output: &mut Items<'a>,
        function: &Function<'_, 'a>,
    ) -> Result<()> {
        self.for_all(arguments, input, &mut |this, arguments| {
            let value = function(arguments, this.meter)?;
            this.emit(Item::computed(value), output)
        })
    }

    fn access(
        &mut self,
        target: &Item<'a>,
        access: Access,
        keys: &[Item<'a>],
        output: &mut Items<'a>,
    ) -> Result<()> {
        let item = match access {
            Access::Each => return target.each(output, self.meter),
            Access::Index => target.index(&keys[0], self.meter)?,
            Access::Slice => target.slice(&keys[0], &keys[1], self.meter)?,
            Access::Path => {
                let path = keys[0].as_array().ok_or_else(|| Error::runtime("a path must be an array"))?;
                path.iter().try_fold(target.clone(), |item, key| item.index(key, self.meter))?
            }
        };
        self.emit(item, output)
    }

    fn collect(&mut self, source: &Filter, input: &Item<'a>, output: &mut Items<'a>) -> Result<()> {
        let mut values = Vec::new();
        self.for_each(source, input, &mut |this, item| {
            copy(&item, this.meter).map(|value| values.push(value))
        })?;
        values.shrink_to_fit();
        self.emit(Item::computed(values), output)
    }

    fn alternative(&mut self, parts: &[Filter; 2], input: &Item<'a>, output: &mut Items<'a>) -> Result<()> {
        let (mut items, outcome) = self.outputs_of(&parts[0], input)?;
        items.retain(Item::is_true);
        if items.is_empty() && outcome.is_ok() {
            return self.run(&parts[1], input, output);
        }
        items.into_iter().try_for_each(|item| self.emit(item, output)).and(outcome)
    }

    /// Depth first, with a stack of its own: the input decides how far this goes.
    fn recurse(&mut self, step: &Filter, input: &Item<'a>, output: &mut Items<'a>) -> Result<()> {
        let mut pending = vec![input.clone()];
        while let Some(item) = pending.pop() {
            let before = pending.len();
            self.emit(item.clone(), output)?;
            self.run(step, &item, &mut pending)?;
            pending[before..].reverse();
        }
        Ok(())
    }

    fn limit(
        &mut self,
        count: &Value,
        source: &Filter,
        input: &Item<'a>,
        output: &mut Items<'a>,
    ) -> Result<()> {
        let count = usize::try_from(integer(count)?.max(0)).unwrap_or(usize::MAX);
        let (items, outcome) = self.outputs_of(source, input)?;
        // jq would have stopped before reaching the error.
        let outcome = if items.len() >= count { Ok(()) } else { outcome };
        items.into_iter().take(count).try_for_each(|item| self.emit(item, output)).and(outcome)
    }

    fn range(&mut self, bounds: &[Item<'a>], output: &mut Items<'a>) -> Result<()> {
        (integer(&bounds[0])?..integer(&bounds[1])?).try_for_each(|number| {
            self.meter.charge(2)?;
            self.emit(Item::computed(number), output)
        })
    }
}

type Function<'f, 'a> = dyn Fn(&[Item<'a>], &mut Meter) -> Result<Value> + 'f;

fn integer(value: &Value) -> Result<i64> {
    let number = value
        .as_f64()
        .ok_or_else(|| Error::Runtime(format!("expected a number, found {}", type_name(value))))?;
    Ok(whole_part(number.ceil()).try_into().unwrap_or(if number < 0.0 { i64::MIN } else { i64::MAX }))
}

fn object(parts: &[Item<'_>], meter: &mut Meter) -> Result<Value> {
    charge_size(&Value::Object(Map::new()), meter)?;
    let entries = parts.as_chunks().0.iter().map(|[key, value]| match copy(key, meter)? {
        Value::String(key) => Ok((key, copy(value, meter)?)),
        other => Err(Error::Runtime(format!("an object's key cannot be {}", type_name(&other)))),
    });
    entries.collect::<Result<Map<_, _>>>().map(Value::Object)
}
