//! Turns jaq's syntax tree into a [`Filter`], refusing what the evaluator does not have.

use std::sync::Arc;

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{BinaryOp, Pattern, Term};
use jaq_core::load::{Lexer, Parser};
use jaq_core::ops::Math;
use jaq_core::path::{Opt, Part};
use serde_json::Value;

use super::{Access, Filter, builtins};
use crate::error::quote;
use crate::limits::{self, MAX_NESTING, Meter};
use crate::{Error, Result};

/// jaq's parser has no limit on its recursion. It goes at most one level deeper for each byte, and a level
/// takes less than this in an unoptimised build. Only the pages that it touches become memory.
const STACK_PER_BYTE: usize = 16 << 10;
/// Room for lowering, and for compiling a regular expression at the bottom of it.
const BASE_STACK: usize = 2 << 20;

/// The functions that are written in jq. `f` and `g` stand for the arguments, and each appears once, so
/// nesting calls cannot multiply the size of the filter.
const DEFINITIONS: [(&str, usize, &str); 28] = [
    ("select", 1, "if f then . else empty end"),
    ("map", 1, "[.[] | f]"),
    ("recurse", 0, ".."),
    ("recurse", 2, "recurse(f | select(g))"),
    ("first", 0, ".[0]"),
    ("last", 0, ".[-1]"),
    ("first", 1, "limit(1; f)"),
    ("range", 1, "range(0; f)"),
    ("isempty", 1, "first((f | false), true)"),
    ("any", 0, "any(.[]; .)"),
    ("any", 1, "any(.[]; f)"),
    ("any", 2, "isempty(f | select(g)) | not"),
    ("all", 0, "all(.[]; .)"),
    ("all", 1, "all(.[]; f)"),
    ("all", 2, "isempty(f | select(g | not))"),
    ("IN", 1, "any(f == .; .)"),
    ("IN", 2, "any(f == g; .)"),
    ("in", 1, ". as $x | f | has($x)"),
    ("inside", 1, ". as $x | f | contains($x)"),
    ("values", 0, "select(. != null)"),
    ("nulls", 0, "select(. == null)"),
    ("booleans", 0, r#"select(type == "boolean")"#),
    ("numbers", 0, r#"select(type == "number")"#),
    ("strings", 0, r#"select(type == "string")"#),
    ("arrays", 0, r#"select(type == "array")"#),
    ("objects", 0, r#"select(type == "object")"#),
    ("iterables", 0, "arrays, objects"),
    ("scalars", 0, "nulls, booleans, numbers, strings"),
];

type Syntax<'s> = Term<&'s str>;

pub(super) fn compile(source: &str) -> Result<Filter> {
    stacker::grow(BASE_STACK + STACK_PER_BYTE * source.len(), || {
        let mut lowering = Lowering { variables: Vec::new(), nesting: 0, patterns: Meter::new() };
        lowering.lower(&parse(source)?, None)
    })
}

fn parse(source: &str) -> Result<Syntax<'_>> {
    let expected = |what: &str, offset| Error::at(source, offset, format_args!("expected {what}"));
    let offset = |part: &str| part.as_ptr().addr().saturating_sub(source.as_ptr().addr());
    let unreadable = || Error::Compile("it is not jq".into());
    let tokens = Lexer::new(source).lex().map_err(|errors| {
        errors.first().map_or_else(unreadable, |(what, rest)| expected(what.as_str(), offset(rest)))
    })?;
    Parser::new(&tokens).parse(Parser::term).map_err(|errors| {
        errors.first().map_or_else(unreadable, |(what, token)| {
            expected(what.as_str(), token.map_or(source.len(), |token| offset(token.0)))
        })
    })
}

/// The call whose definition is being lowered. Its arguments belong to the scope of the caller.
#[derive(Clone, Copy)]
struct Frame<'f> {
    arguments: &'f [Syntax<'f>],
    caller: Option<&'f Frame<'f>>,
}

type Scope<'f> = Option<&'f Frame<'f>>;

struct Lowering {
    /// The names in scope. A definition's own get a prefix that users cannot write, so they shadow nothing.
    variables: Vec<String>,
    nesting: usize,
    /// Bounds the time and memory that all literal regular expressions take together.
    patterns: Meter,
}

impl Lowering {
    fn lower(&mut self, term: &Syntax<'_>, scope: Scope<'_>) -> Result<Filter> {
        self.nested(1, |this| this.term(term, scope))
    }

    /// Runs `build` for something that ends up `levels` further down in the filter.
    fn nested(&mut self, levels: usize, build: impl FnOnce(&mut Self) -> Result<Filter>) -> Result<Filter> {
        self.nesting += levels;
        if self.nesting > MAX_NESTING {
            return Err(Error::Compile(limits::too_nested()));
        }
        let filter = build(self)?;
        self.nesting -= levels;
        Ok(filter)
    }

    fn all(&mut self, terms: &[Syntax<'_>], scope: Scope<'_>) -> Result<Vec<Filter>> {
        terms.iter().map(|term| self.lower(term, scope)).collect()
    }

    fn or(&mut self, term: Option<&Syntax<'_>>, default: Filter, scope: Scope<'_>) -> Result<Filter> {
        term.map_or(Ok(default), |term| self.lower(term, scope))
    }

    fn term(&mut self, term: &Syntax<'_>, scope: Scope<'_>) -> Result<Filter> {
        Ok(match term {
            Term::Id => Filter::Identity,
            Term::Recurse => {
                Filter::Recurse(Box::new(access(Filter::Identity, Access::Each, Vec::new(), true)))
            }
            Term::Num(digits) => literal(
                builtins::parse_number(digits)
                    .ok_or_else(|| Error::Compile("a number is out of range".into()))?,
            ),
            Term::Str(None, parts) => self.string(parts, scope)?,
            Term::Arr(items) => Filter::Collect(Box::new(self.or(items.as_deref(), EMPTY, scope)?)),
            Term::Obj(entries) => self.object(entries, scope)?,
            Term::Neg(operand) => Filter::Math(Math::Sub, vec![literal(0), self.lower(operand, scope)?]),
            Term::BinOp(_, BinaryOp::Comma, _) => self.comma(term, scope)?,
            Term::BinOp(left, operator, right) => self.binary(left, operator, right, scope)?,
            Term::TryCatch(body, handler) => {
                Filter::Try(Box::new([self.lower(body, scope)?, self.or(handler.as_deref(), EMPTY, scope)?]))
            }
            Term::IfThenElse(branches, otherwise) => self.nested(branches.len() - 1, |this| {
                let otherwise = this.or(otherwise.as_deref(), Filter::Identity, scope)?;
                branches.iter().try_rfold(otherwise, |otherwise, (condition, then)| {
                    Ok(choose(this.lower(condition, scope)?, this.lower(then, scope)?, otherwise))
                })
            })?,
            Term::Var(name) => match self.variables.iter().rposition(|known| *known == scoped(name, scope)) {
                Some(index) => Filter::Variable(index),
                None => return Err(Error::Compile(format!("undefined variable {}", quote(name)))),
            },
            Term::Path(target, path) => self.nested(path.0.len(), |this| {
                let target = this.lower(target, scope)?;
                path.0
                    .iter()
                    .try_fold(target, |target, (part, opt)| this.path_part(target, part, *opt, scope))
            })?,
            Term::Call(name, arguments) => self.call(name, arguments, scope)?,
            Term::Str(Some(format), _) => return Err(unsupported(&quote(format))),
            Term::Def(..) => return Err(unsupported("def")),
            Term::Fold(keyword, ..) => return Err(unsupported(keyword)),
            Term::Label(..) | Term::Break(_) => return Err(unsupported("label")),
        })
    }

    fn path_part(
        &mut self,
        target: Filter,
        part: &Part<Syntax<'_>>,
        opt: Opt,
        scope: Scope<'_>,
    ) -> Result<Filter> {
        let (kind, subscripts) = match part {
            Part::Index(key) => (Access::Index, vec![self.lower(key, scope)?]),
            Part::Range(None, None) => (Access::Each, Vec::new()),
            Part::Range(from, to) => {
                let mut bound =
                    |term: &Option<Syntax<'_>>| self.or(term.as_ref(), literal(Value::Null), scope);
                (Access::Slice, vec![bound(from)?, bound(to)?])
            }
        };
        Ok(access(target, kind, subscripts, matches!(opt, Opt::Optional)))
    }

    /// Kept flat, so that a list of paths is limited only by its length.
    fn comma(&mut self, mut term: &Syntax<'_>, scope: Scope<'_>) -> Result<Filter> {
        let mut parts = Vec::new();
        while let Term::BinOp(rest, BinaryOp::Comma, last) = term {
            parts.push(self.lower(last, scope)?);
            term = rest;
        }
        parts.push(self.lower(term, scope)?);
        parts.reverse();
        Ok(Filter::Comma(parts))
    }

    fn binary(
        &mut self,
        left: &Syntax<'_>,
        operator: &BinaryOp<&str>,
        right: &Syntax<'_>,
        scope: Scope<'_>,
    ) -> Result<Filter> {
        let left = self.lower(left, scope)?;
        if let BinaryOp::Pipe(Some(Pattern::Var(name))) = operator {
            self.variables.push(scoped(name, scope));
            let body = self.lower(right, scope)?;
            self.variables.pop();
            return Ok(Filter::Bind(Box::new([left, body])));
        }
        let right = self.lower(right, scope)?;
        let as_bool = |filter| choose(filter, literal(true), literal(false));
        Ok(match operator {
            BinaryOp::Pipe(None) => Filter::Pipe(Box::new([left, right])),
            BinaryOp::Alt => Filter::Alternative(Box::new([left, right])),
            BinaryOp::Or => choose(left, literal(true), as_bool(right)),
            BinaryOp::And => choose(left, as_bool(right), literal(false)),
            BinaryOp::Math(operator) => Filter::Math(*operator, vec![left, right]),
            BinaryOp::Cmp(operator) => Filter::Compare(*operator, vec![left, right]),
            BinaryOp::Pipe(Some(_)) => return Err(unsupported("destructuring")),
            _ => return Err(unsupported("assignment")),
        })
    }

    fn string(&mut self, parts: &[StrPart<&str, Syntax<'_>>], scope: Scope<'_>) -> Result<Filter> {
        let mut pieces = Vec::new();
        let mut text = String::new();
        for part in parts {
            match part {
                StrPart::Str(more) => text.push_str(more),
                StrPart::Char(more) => text.push(*more),
                StrPart::Term(term) => {
                    let shown = [self.lower(term, scope)?, self.call("tostring", &[], scope)?];
                    pieces.extend([literal(std::mem::take(&mut text)), Filter::Pipe(Box::new(shown))]);
                }
            }
        }
        if pieces.is_empty() {
            return Ok(literal(text));
        }
        pieces.push(literal(text));
        Ok(Filter::Call(builtins::concatenate, pieces))
    }

    fn object(&mut self, entries: &[(Syntax<'_>, Option<Syntax<'_>>)], scope: Scope<'_>) -> Result<Filter> {
        let mut parts = Vec::new();
        for (key, value) in entries {
            parts.extend(match (key, value) {
                (_, Some(value)) => [self.lower(key, scope)?, self.lower(value, scope)?],
                (Term::Var(name), None) => [literal(name.trim_start_matches('$')), self.lower(key, scope)?],
                (Term::Str(None, parts), None) if let [StrPart::Str(name)] = parts[..] => {
                    [literal(name), access(Filter::Identity, Access::Index, vec![literal(name)], false)]
                }
                (_, None) => return Err(unsupported("a computed key without a value")),
            });
        }
        Ok(Filter::Object(parts))
    }

    fn call(&mut self, name: &str, arguments: &[Syntax<'_>], scope: Scope<'_>) -> Result<Filter> {
        if let (Some(frame), Some(index)) =
            (scope, ["f", "g"].iter().position(|&parameter| parameter == name))
        {
            return self.term(&frame.arguments[index], frame.caller);
        }
        if let Some((.., body)) =
            DEFINITIONS.iter().find(|known| (known.0, known.1) == (name, arguments.len()))
        {
            return self.term(&parse(body)?, Some(&Frame { arguments, caller: scope }));
        }
        Ok(match (name, arguments) {
            ("empty", []) => EMPTY,
            ("null", []) => literal(Value::Null),
            ("true" | "false", []) => literal(name == "true"),
            ("recurse", [step]) => Filter::Recurse(Box::new(self.lower(step, scope)?)),
            ("last", [source]) => Filter::Last(Box::new(self.lower(source, scope)?)),
            ("limit", [count, source]) => {
                Filter::Limit(Box::new([self.lower(count, scope)?, self.lower(source, scope)?]))
            }
            ("range", [_, _]) => Filter::Range(self.all(arguments, scope)?),
            ("getpath", [_]) => access(Filter::Identity, Access::Path, self.all(arguments, scope)?, false),
            _ => self.builtin(name, arguments, scope)?,
        })
    }

    fn builtin(&mut self, name: &str, arguments: &[Syntax<'_>], scope: Scope<'_>) -> Result<Filter> {
        let builtin = builtins::named(name, arguments.len()).ok_or_else(|| {
            Error::Compile(format!(
                "unknown or unsupported function {}",
                quote(&format!("{name}/{}", arguments.len()))
            ))
        })?;
        let arguments = self.all(arguments, scope)?;
        let pattern = match (name, arguments.as_slice()) {
            ("test", [Filter::Literal(source)]) => {
                builtins::pattern(source, &Value::Null, &mut self.patterns)
            }
            ("test", [Filter::Literal(source), Filter::Literal(flags)]) => {
                builtins::pattern(source, flags, &mut self.patterns)
            }
            _ => return Ok(Filter::Call(builtin, arguments)),
        };
        pattern.map(|pattern| Filter::Test(Box::new(pattern))).map_err(|error| Error::Compile(error.cause()))
    }
}

const EMPTY: Filter = Filter::Comma(Vec::new());

fn scoped(name: &str, scope: Scope<'_>) -> String {
    if scope.is_some() { format!(" {name}") } else { name.into() }
}

fn literal(value: impl Into<Value>) -> Filter {
    Filter::Literal(Arc::new(value.into()))
}

fn choose(condition: Filter, then: Filter, otherwise: Filter) -> Filter {
    Filter::If(Box::new([condition, then, otherwise]))
}

fn access(target: Filter, access: Access, subscripts: Vec<Filter>, optional: bool) -> Filter {
    Filter::Access { target: Box::new(target), access, subscripts, optional }
}

fn unsupported(what: &str) -> Error {
    Error::Compile(format!("{what} is not supported"))
}
