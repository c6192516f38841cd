//! Parses Python, and keeps only what can show where an app comes from: imports, assignments, calls and definitions.

use std::ops::ControlFlow;
use std::rc::Rc;

use tree_sitter::{Node, ParseOptions, ParseState};

/// Anything that is nested more deeply than this is left out.
const MAX_DEPTH: usize = 24;
/// Names are copied many times, so their length is bounded.
pub const MAX_NAME_BYTES: usize = 200;
/// All files together may take this many of the parser's rounds, which is enough for some megabytes of usual code.
/// Unlike a limit on time, this gives a client and its server the same result.
const MAX_ROUNDS: usize = 40_000;
/// The statements whose blocks are taken to run, whatever their conditions.
const BLOCKS: [&str; 8] = [
    "block",
    "decorated_definition",
    "elif_clause",
    "else_clause",
    "except_clause",
    "if_statement",
    "try_statement",
    "with_statement",
];

pub enum Statement {
    Assign(String, Expression),
    /// Binds `name` to a dotted path, which begins with dots if it is relative.
    Import {
        name: String,
        path: String,
    },
    /// `from MODULE import *`.
    ImportAll(String),
    Function(String, Rc<Function>),
    Class {
        name: String,
        bases: Vec<Expression>,
    },
    Return(Expression),
    /// A call whose result is dropped, with the last part of its function's name.
    Call(String),
}

pub struct Function {
    pub needs_arguments: bool,
    pub body: Vec<Statement>,
}

pub enum Expression {
    Name(String),
    Attribute(Box<Expression>, String),
    Call { function: Box<Expression>, first_argument: Box<Expression> },
    Other,
}

pub struct Parser {
    parser: tree_sitter::Parser,
    rounds_left: usize,
}

impl Parser {
    pub fn new() -> Self {
        let mut parser = tree_sitter::Parser::new();
        // This fails only if the two crates' versions do not match. No file is parsed then, which the tests would show.
        let _ = parser.set_language(&tree_sitter_python::LANGUAGE.into());
        Self { parser, rounds_left: MAX_ROUNDS }
    }

    pub fn is_exhausted(&self) -> bool {
        self.rounds_left == 0
    }

    /// Returns the statements that run when the module is imported. There are none once the parser is exhausted.
    pub fn parse(&mut self, source: &str) -> Vec<Statement> {
        // A long comment takes the parser time, but no round.
        self.rounds_left = self.rounds_left.saturating_sub(1 + source.len() / 1000);
        let mut count_round = |_: &ParseState| {
            self.rounds_left = self.rounds_left.saturating_sub(1);
            if self.rounds_left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let options = ParseOptions::new().progress_callback(&mut count_round);
        let mut read = |offset: usize, _| source.as_bytes().get(offset..).unwrap_or_default();
        self.parser.reset();
        match self.parser.parse_with_options(&mut read, None, Some(options)) {
            Some(tree) => Source(source).block(tree.root_node(), 0),
            None => Vec::new(),
        }
    }
}

fn children(node: Node<'_>) -> Vec<Node<'_>> {
    node.named_children(&mut node.walk()).filter(|child| child.kind() != "comment").collect()
}

struct Source<'a>(&'a str);

impl Source<'_> {
    /// Returns a node's text, or nothing if that is too long for a name.
    fn text(&self, node: Node<'_>) -> &str {
        self.0.get(node.byte_range()).filter(|text| text.len() <= MAX_NAME_BYTES).unwrap_or_default()
    }

    fn field(&self, node: Node<'_>, name: &str) -> &str {
        node.child_by_field_name(name).map_or("", |child| self.text(child))
    }

    fn block(&self, node: Node<'_>, depth: usize) -> Vec<Statement> {
        if depth > MAX_DEPTH {
            return Vec::new();
        }
        let condition = self.field(node, "condition");
        let is_for_scripts = condition.contains("__main__") && condition.contains("==");
        let skipped = node.child_by_field_name("consequence").filter(|_| is_for_scripts);
        let running = children(node).into_iter().filter(|child| Some(*child) != skipped);
        running.flat_map(|child| self.statements(child, depth + 1)).collect()
    }

    fn statements(&self, node: Node<'_>, depth: usize) -> Vec<Statement> {
        let name = || self.field(node, "name").to_owned();
        match node.kind() {
            kind if BLOCKS.contains(&kind) || kind == "expression_statement" => self.block(node, depth),
            "assignment" => self.assignments(node),
            "import_statement" | "import_from_statement" => self.imports(node),
            "call" => vec![Statement::Call(self.field(node, "function").rsplit('.').next().unwrap_or_default().into())],
            "return_statement" => vec![Statement::Return(self.expression(children(node).first().copied(), 0))],
            // A server cannot call a factory that is `async`.
            "function_definition" if node.child(0).is_some_and(|first| first.kind() != "async") => {
                let parameters = node.child_by_field_name("parameters").map(children).unwrap_or_default();
                let is_required = |parameter: &Node<'_>| {
                    ["identifier", "typed_parameter"].contains(&parameter.kind())
                        && !self.text(*parameter).starts_with('*')
                };
                let body = node.child_by_field_name("body").map(|body| self.block(body, depth)).unwrap_or_default();
                let function = Function { needs_arguments: parameters.iter().any(is_required), body };
                vec![Statement::Function(name(), Rc::new(function))]
            }
            "class_definition" => {
                let bases = node.child_by_field_name("superclasses").map(children).unwrap_or_default();
                let bases = bases.into_iter().map(|base| self.expression(Some(base), 0)).collect();
                vec![Statement::Class { name: name(), bases }]
            }
            _ => Vec::new(),
        }
    }

    /// Reads `a = VALUE`, or `a = b = VALUE`.
    fn assignments(&self, node: Node<'_>) -> Vec<Statement> {
        let is_assignment = |node: &Node<'_>| node.kind() == "assignment";
        let chain: Vec<_> =
            std::iter::successors(Some(node), |node| node.child_by_field_name("right").filter(is_assignment))
                .take(MAX_DEPTH)
                .collect();
        let value = chain.last().and_then(|last| last.child_by_field_name("right"));
        let targets = chain.iter().filter_map(|node| node.child_by_field_name("left"));
        let names = targets.filter(|target| target.kind() == "identifier");
        names.map(|name| Statement::Assign(self.text(name).into(), self.expression(value, 0))).collect()
    }

    fn imports(&self, node: Node<'_>) -> Vec<Statement> {
        let module = self.field(node, "module_name");
        if children(node).iter().any(|child| child.kind() == "wildcard_import") {
            return vec![Statement::ImportAll(module.into())];
        }

        let prefix = if module.is_empty() || module.ends_with('.') { module.into() } else { format!("{module}.") };
        let import = |item: Node<'_>| {
            let (name, path) = match item.kind() {
                "aliased_import" => (self.field(item, "alias"), self.field(item, "name")),
                _ => {
                    // `import a.b` binds `a`.
                    let first = self.text(item).split('.').next().unwrap_or_default();
                    (first, first)
                }
            };
            Statement::Import { name: name.into(), path: format!("{prefix}{path}") }
        };
        node.children_by_field_name("name", &mut node.walk()).map(import).collect()
    }

    fn expression(&self, node: Option<Node<'_>>, depth: usize) -> Expression {
        let Some(node) = node.filter(|_| depth < MAX_DEPTH) else { return Expression::Other };
        let inner = |child| self.expression(child, depth + 1);
        match node.kind() {
            "identifier" => Expression::Name(self.text(node).into()),
            "parenthesized_expression" | "conditional_expression" => inner(children(node).first().copied()),
            "keyword_argument" => inner(node.child_by_field_name("value")),
            "attribute" => {
                let object = inner(node.child_by_field_name("object"));
                Expression::Attribute(Box::new(object), self.field(node, "attribute").into())
            }
            "call" => {
                let arguments = node.child_by_field_name("arguments").map(children).unwrap_or_default();
                let function = Box::new(inner(node.child_by_field_name("function")));
                Expression::Call { function, first_argument: Box::new(inner(arguments.first().copied())) }
            }
            _ => Expression::Other,
        }
    }
}
