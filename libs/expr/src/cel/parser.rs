//! Parses by recursive descent, resolving each name as it is met.

use std::fmt::Display;
use std::sync::Arc;

use super::ast::{Element, Expr, ExprKind, Macro, Operator};
use super::lexer::{self, Token};
use super::library::{self, Style};
use super::value::Value;
use super::{Dialect, Program, check};
use crate::error::quote;
use crate::limits::{self, MAX_NESTING, Meter};
use crate::pattern::{CACHE_BYTES, Pattern};
use crate::{Error, Result};

const TYPES: [&str; 11] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "optional_type", "string", "type", "uint"];
/// What a token takes in memory once it is parsed, in the meter's units.
const TOKEN_COST: usize = 8;

pub(super) fn parse(dialect: Dialect, source: &str, meter: &mut Meter) -> Result<Program> {
    let too_large = |error: Error| Error::Compile(error.cause());
    meter.charge_text(source.len()).map_err(too_large)?;
    let tokens = lexer::tokenize(source)?;
    meter.charge(tokens.len() * TOKEN_COST).map_err(too_large)?;
    let mut parser = Parser {
        dialect,
        source,
        tokens,
        position: 0,
        nesting: 0,
        locals: Vec::new(),
        meter,
        uses_scores: false,
    };
    let root = parser.expression()?;
    match parser.peek(0) {
        Token::End => Ok(Program { root, dialect, uses_scores: parser.uses_scores }),
        _ => Err(parser.expected("an operator")),
    }
}

struct Parser<'a> {
    dialect: Dialect,
    source: &'a str,
    tokens: Vec<(Token<'a>, usize)>,
    position: usize,
    nesting: usize,
    /// The variables of the enclosing macros.
    locals: Vec<&'a str>,
    meter: &'a mut Meter,
    uses_scores: bool,
}

/// The grammar, from the loosest binding to the tightest.
impl<'a> Parser<'a> {
    fn expression(&mut self) -> Result<Expr> {
        if self.nesting == MAX_NESTING {
            return Err(self.error(self.position, limits::too_nested()));
        }
        self.nesting += 1;
        let mut expr = self.logic(true)?;
        if self.eat("?") {
            expr = self.conditional(expr)?;
        }
        self.nesting -= 1;
        Ok(expr)
    }

    fn conditional(&mut self, condition: Expr) -> Result<Expr> {
        let at = self.position - 1;
        let then = self.logic(true)?;
        self.expect(":")?;
        let otherwise = self.expression()?;
        self.build(at, ExprKind::Conditional { condition, then, otherwise })
    }

    /// A chain of `||` if `decisive`, else of `&&`. It is kept flat, so its length is not limited.
    fn logic(&mut self, decisive: bool) -> Result<Expr> {
        let at = self.position;
        let mut terms = Vec::new();
        while terms.is_empty() || self.eat(if decisive { "||" } else { "&&" }) {
            terms.push(if decisive { self.logic(false) } else { self.binary(0) }?);
        }
        match <[Expr; 1]>::try_from(terms) {
            Ok([only]) => Ok(only),
            Err(terms) => self.build(at, ExprKind::Logic { decisive, terms }),
        }
    }

    fn binary(&mut self, precedence: u8) -> Result<Expr> {
        let mut left = self.unary()?;
        while let Some(operator) =
            Operator::ALL.into_iter().find(|op| op.precedence() >= precedence && self.is(0, op.symbol()))
        {
            let at = self.advance();
            let right = self.binary(operator.precedence() + 1)?;
            left = self.build(at, ExprKind::Binary(operator, left, right))?;
        }
        Ok(left)
    }

    fn unary(&mut self) -> Result<Expr> {
        let first = self.position;
        // The last minus before an integer is its sign.
        while self.is(0, "!") || (self.is(0, "-") && !matches!(self.peek(1), Token::Int(_))) {
            self.advance();
        }
        let prefixes = first..self.position;
        let mut expr = self.primary()?;
        while self.is(0, ".") || self.is(0, "[") {
            expr = self.member(expr)?;
        }
        prefixes.rev().try_fold(expr, |operand, at| match self.tokens[at].0 {
            Token::Symbol("!") => self.build(at, ExprKind::Not(operand)),
            _ => self.build(at, ExprKind::Negate(operand)),
        })
    }

    fn member(&mut self, operand: Expr) -> Result<Expr> {
        let dotted = self.is(0, ".");
        let at = self.advance();
        let optional = self.eat("?");
        let key = match *self.peek(0) {
            _ if !dotted => self.enclosed("]")?,
            Token::Word(name) if !optional && self.is(1, "(") => return self.method(operand, name),
            Token::Word(name) | Token::Field(name) => {
                self.advance();
                Expr::literal(name)
            }
            _ => return Err(self.expected("a field's name")),
        };
        self.build(at, ExprKind::Access { operand, key, optional, dotted })
    }

    fn primary(&mut self) -> Result<Expr> {
        let negative = self.eat("-");
        let token = self.peek(0).clone();
        let at = self.advance();
        match token {
            Token::Literal(value) => Ok(Expr::literal(value)),
            Token::Int(magnitude) => self.integer(at, negative, magnitude),
            Token::Word(name) => self.name(at, name),
            Token::Symbol("(") => self.enclosed(")"),
            Token::Symbol("[") => self.list(at),
            Token::Symbol("{") => self.map(at),
            _ => {
                self.position = at;
                Err(self.expected("a value"))
            }
        }
    }

    fn integer(&self, at: usize, negative: bool, magnitude: u64) -> Result<Expr> {
        let signed = if negative { -i128::from(magnitude) } else { i128::from(magnitude) };
        let integer = i64::try_from(signed).map_err(|_| self.error(at, "a number is out of range"))?;
        Ok(Expr::literal(Value::Int(integer)))
    }

    fn list(&mut self, at: usize) -> Result<Expr> {
        let items = self.separated("]", |parser| {
            Ok(Element { optional: parser.eat("?"), value: parser.expression()? })
        })?;
        self.build(at, ExprKind::List(items))
    }

    fn map(&mut self, at: usize) -> Result<Expr> {
        let entries = self.separated("}", |parser| {
            let optional = parser.eat("?");
            Ok((parser.enclosed(":")?, Element { optional, value: parser.expression()? }))
        })?;
        self.build(at, ExprKind::Map(entries))
    }

    fn enclosed(&mut self, close: &str) -> Result<Expr> {
        let inner = self.expression()?;
        self.expect(close)?;
        Ok(inner)
    }

    fn separated<T>(&mut self, close: &str, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                self.expect(close)?;
                break;
            }
        }
        Ok(items)
    }
}

/// Names: variables, functions and macros.
impl<'a> Parser<'a> {
    fn name(&mut self, at: usize, name: &'a str) -> Result<Expr> {
        if self.eat("(") {
            let arguments = self.separated(")", Self::expression)?;
            return self.call(at, name, Style::Function, arguments);
        }
        if let Some(kind) = self.variable(name) {
            return Ok(Expr::new(kind));
        }
        if let (true, Token::Word(member), true) = (self.is(0, "."), self.peek(1), self.is(2, "("))
            && library::is_namespace(name)
        {
            let name = format!("{name}.{member}");
            self.position += 3;
            let arguments = self.separated(")", Self::expression)?;
            return self.call(at, &name, Style::Function, arguments);
        }
        Err(self.error(at, format_args!("undeclared variable {}", quote(name))))
    }

    fn variable(&self, name: &str) -> Option<ExprKind> {
        if let Some(index) = self.locals.iter().rposition(|&local| local == name) {
            return Some(ExprKind::Local(index));
        }
        match (self.dialect, name) {
            (Dialect::Manifest, "object")
            | (Dialect::Cluster, "managedCluster")
            | (Dialect::Gate, "clusters") => Some(ExprKind::InputVariable),
            (Dialect::Manifest, "result") => Some(ExprKind::ResultVariable),
            _ => TYPES
                .into_iter()
                .find(|&known| known == name)
                .map(|name| ExprKind::Literal(Value::Type(name))),
        }
    }

    fn method(&mut self, receiver: Expr, name: &str) -> Result<Expr> {
        let at = self.position;
        self.position += 2;
        if let Some(kind) = Macro::named(name) {
            return self.macro_call(at, kind, receiver);
        }
        let mut arguments = self.separated(")", Self::expression)?;
        arguments.insert(0, receiver);
        self.call(at, name, Style::Method, arguments)
    }

    fn macro_call(&mut self, at: usize, kind: Macro, range: Expr) -> Result<Expr> {
        let Token::Word(variable) = *self.peek(0) else { return Err(self.expected("a variable's name")) };
        self.advance();
        self.expect(",")?;
        self.locals.push(variable);
        let mut filter = None;
        let mut body = self.expression()?;
        if kind == Macro::Map && self.eat(",") {
            (filter, body) = (Some(body), self.expression()?);
        }
        self.locals.pop();
        self.expect(")")?;
        self.build(at, ExprKind::Macro { kind, range, filter, body })
    }

    fn call(&mut self, at: usize, name: &str, style: Style, mut arguments: Vec<Expr>) -> Result<Expr> {
        let kind = match (style, name) {
            (Style::Function, "has") => match <[Expr; 1]>::try_from(arguments).map(|[field]| *field.kind) {
                Ok(ExprKind::Access { operand, key, optional: false, dotted: true }) => {
                    ExprKind::Has { operand, key }
                }
                _ => return Err(self.error(at, "has() takes one field, such as has(a.b)")),
            },
            (Style::Method, "or" | "orValue") => match <[Expr; 2]>::try_from(arguments) {
                Ok([optional, fallback]) => {
                    ExprKind::Fallback { optional, fallback, unwrap: name == "orValue" }
                }
                Err(_) => return Err(self.error(at, format_args!("{name}() takes one argument"))),
            },
            _ => {
                let function = library::resolve(self.dialect, name, style, arguments.len())
                    .map_err(|message| self.error(at, message))?;
                self.uses_scores |= name == "scores";
                if let ("matches" | "find" | "findAll", Some(pattern)) = (name, arguments.get_mut(1)) {
                    self.precompile(pattern).map_err(|error| self.error(at, error.cause()))?;
                }
                ExprKind::Call(function, arguments)
            }
        };
        self.build(at, kind)
    }

    fn precompile(&mut self, pattern: &mut Expr) -> Result<()> {
        if let ExprKind::Literal(Value::String(source)) = &*pattern.kind {
            self.meter.charge_text(CACHE_BYTES)?;
            *pattern = Expr::literal(Value::Pattern(Arc::new(Pattern::compile(source, self.meter)?)));
        }
        Ok(())
    }
}

/// Tokens and errors. `at` is the index of a token.
impl<'a> Parser<'a> {
    fn build(&self, at: usize, kind: ExprKind) -> Result<Expr> {
        if let Some(message) = check::type_error(&kind) {
            return Err(self.error(at, message));
        }
        let expr = Expr::new(kind);
        if expr.height > MAX_NESTING { Err(self.error(at, limits::too_nested())) } else { Ok(expr) }
    }

    fn peek(&self, ahead: usize) -> &Token<'a> {
        self.tokens.get(self.position + ahead).map_or(&Token::End, |(token, _)| token)
    }

    fn is(&self, ahead: usize, symbol: &str) -> bool {
        matches!(self.peek(ahead), Token::Symbol(found) if *found == symbol)
    }

    /// Passes a token and returns its index.
    fn advance(&mut self) -> usize {
        self.position += 1;
        self.position - 1
    }

    fn eat(&mut self, symbol: &str) -> bool {
        let found = self.is(0, symbol);
        self.position += usize::from(found);
        found
    }

    fn expect(&mut self, symbol: &str) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(&quote(symbol))) }
    }

    fn expected(&self, wanted: &str) -> Error {
        let found = match self.peek(0) {
            Token::Word(text) | Token::Field(text) | Token::Symbol(text) => quote(text),
            Token::Int(_) | Token::Literal(_) => "a literal".into(),
            Token::End => "the end".into(),
        };
        self.error(self.position, format_args!("expected {wanted} but found {found}"))
    }

    fn error(&self, at: usize, message: impl Display) -> Error {
        Error::at(self.source, self.tokens.get(at).map_or(self.source.len(), |&(_, offset)| offset), message)
    }
}
