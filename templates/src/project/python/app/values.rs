//! Works out what the names in a project's modules stand for, without running any of its code.
//!
//! This goes through the statements in order, as Python would, and follows imports and calls within the project. It only
//! tells apps, and what makes them, from everything else.

use std::collections::HashMap;
use std::rc::Rc;

use super::frameworks::Framework;
use super::syntax::{Expression, Function, MAX_NAME_BYTES, Parser, Statement};
use crate::project::folder::Folder;

/// How many statements and names are looked at in all.
const MAX_STEPS: usize = 200_000;
/// How many imports and calls are followed in a row.
const MAX_DEPTH: usize = 16;
/// These wrap an app in another app, like any class whose name ends in `Middleware`.
const MIDDLEWARE: [&str; 5] = ["Middleware", ".ASGIStaticFilesHandler", ".Cling", ".ProxyFix", ".WhiteNoise"];

#[derive(Clone)]
pub enum Value {
    App(&'static Framework),
    /// The result of code that was given an app, or that made one. It is an app only if its name says so,
    /// and if its module has no other.
    Wrapper(&'static Framework),
    /// A class or a function of a framework, or a subclass of one.
    Constructor(&'static Framework),
    /// A function, with the index of the module that defines it.
    Function(Rc<Function>, usize),
    /// What has this dotted path. For the project's own modules, the path starts from its top.
    Imported(String),
    Unknown,
}

#[derive(Clone, Default)]
struct Scope {
    values: HashMap<String, Value>,
    /// The modules of `from MODULE import *`.
    wildcards: Vec<String>,
}

/// One of the project's files.
pub struct Module {
    /// The folder that it is in, as a dotted path.
    package: String,
    scope: Scope,
    pub statements: Rc<[Statement]>,
}

pub struct Modules<'a> {
    folder: Folder<'a>,
    parser: Parser,
    pub loaded: Vec<Module>,
    /// The index in `loaded` of each dotted path that has been looked for.
    indexes: HashMap<String, Option<usize>>,
    steps_left: usize,
    depth: usize,
}

impl<'a> Modules<'a> {
    pub fn new(folder: Folder<'a>) -> Self {
        Self {
            folder,
            parser: Parser::new(),
            loaded: Vec::new(),
            indexes: HashMap::new(),
            steps_left: MAX_STEPS,
            depth: 0,
        }
    }

    /// Returns the index of the project's module with this dotted path, and reads it if need be.
    pub fn load(&mut self, path: &str) -> Option<usize> {
        if let Some(index) = self.indexes.get(path) {
            return *index;
        }
        if self.parser.is_exhausted() {
            return None;
        }
        let file = path.replace('.', "/");
        let found = match self.folder.read_if_possible(&format!("{file}/__init__.py")) {
            Some(source) => Some((source, path)),
            None => self.folder.read_if_possible(&format!("{file}.py")).map(|source| (source, parent_of(path))),
        };
        let index = found.is_some().then_some(self.loaded.len());
        // The module is registered before it runs, so that a circular import finds what it has defined so far.
        self.indexes.insert(path.into(), index);

        let (source, package) = found?;
        let statements: Rc<[Statement]> = self.parser.parse(&source).into();
        self.loaded.push(Module { package: package.into(), scope: Scope::default(), statements: statements.clone() });
        self.run(&statements, index?, &mut None);
        index
    }

    /// Returns what a name at the top of a module stands for.
    pub fn global(&mut self, module: usize, name: &str) -> Value {
        let value = self.look_up(module, &None, name);
        self.follow(value)
    }

    /// Returns the result of calling `function`.
    pub fn call(&mut self, function: Value, first_argument: Value) -> Value {
        if let (Value::Imported(path), Value::App(_)) = (&function, &first_argument)
            && MIDDLEWARE.iter().any(|ending| path.ends_with(ending))
        {
            return first_argument;
        }
        let result = match self.follow(function) {
            Value::Constructor(framework) => Value::App(framework),
            Value::Function(function, module) => {
                self.nested(|modules| modules.run(&function.body, module, &mut Some(Scope::default())))
            }
            _ => Value::Unknown,
        };
        match (result, first_argument) {
            (Value::Unknown, Value::App(framework) | Value::Wrapper(framework)) => Value::Wrapper(framework),
            (result, _) => result,
        }
    }

    /// Goes through statements, in a function if there are `locals`. Returns what that function returns.
    fn run(&mut self, statements: &[Statement], module: usize, locals: &mut Option<Scope>) -> Value {
        let mut returned = Value::Unknown;
        let mut made = None;
        for statement in statements {
            if !self.take_step() {
                break;
            }
            let (name, value) = match statement {
                Statement::Assign(name, expression) => (name, self.evaluate(expression, module, locals)),
                Statement::Import { name, path } => (name, Value::Imported(self.absolute(path, module))),
                Statement::Function(name, function) => (name, Value::Function(function.clone(), module)),
                Statement::Class { name, bases } => (name, self.subclass(bases, module, locals)),
                Statement::ImportAll(path) => {
                    let path = self.absolute(path, module);
                    self.loaded[module].scope.wildcards.push(path);
                    continue;
                }
                Statement::Return(expression) => {
                    let value = self.evaluate(expression, module, locals);
                    returned = match (self.follow(value), made) {
                        (value @ (Value::App(_) | Value::Wrapper(_)), _) => value,
                        (_, Some(framework)) => Value::Wrapper(framework),
                        _ => returned,
                    };
                    continue;
                }
                Statement::Call(_) => continue,
            };
            if let Value::App(framework) = value {
                made = Some(framework);
            }
            // A fallback such as `app = None` under `except` must not hide the app, and nor must `api = wrap(api)`.
            let scope = locals.as_mut().unwrap_or(&mut self.loaded[module].scope);
            let keeps_earlier = matches!(
                (scope.values.get(name), &value),
                (Some(_), Value::Unknown) | (Some(Value::App(_)), Value::Wrapper(_))
            );
            if !keeps_earlier {
                scope.values.insert(name.clone(), value);
            }
        }
        returned
    }

    fn subclass(&mut self, bases: &[Expression], module: usize, locals: &Option<Scope>) -> Value {
        for base in bases {
            let base = self.evaluate(base, module, locals);
            if let constructor @ Value::Constructor(_) = self.follow(base) {
                return constructor;
            }
        }
        Value::Unknown
    }

    fn evaluate(&mut self, expression: &Expression, module: usize, locals: &Option<Scope>) -> Value {
        match expression {
            Expression::Name(name) => self.look_up(module, locals, name),
            Expression::Attribute(object, name) => match self.evaluate(object, module, locals) {
                Value::Imported(path) if path.len() < MAX_NAME_BYTES => Value::Imported(format!("{path}.{name}")),
                _ => Value::Unknown,
            },
            Expression::Call { function, first_argument } => {
                let function = self.evaluate(function, module, locals);
                let argument = self.evaluate(first_argument, module, locals);
                let argument = self.follow(argument);
                self.call(function, argument)
            }
            Expression::Other => Value::Unknown,
        }
    }

    fn look_up(&mut self, module: usize, locals: &Option<Scope>, name: &str) -> Value {
        let globals = &self.loaded[module].scope;
        if let Some(value) = locals.iter().chain([globals]).find_map(|scope| scope.values.get(name)) {
            return value.clone();
        }
        let candidates: Vec<_> =
            globals.wildcards.iter().take(MAX_DEPTH).map(|path| format!("{path}.{name}")).collect();
        let mut values = candidates.into_iter().map(|path| self.follow(Value::Imported(path)));
        values.find(|value| !matches!(value, Value::Unknown)).unwrap_or(Value::Unknown)
    }

    /// Replaces an imported value with what it is in the module that defines it.
    fn follow(&mut self, value: Value) -> Value {
        let Value::Imported(path) = value else { return value };
        if let Some(framework) = Framework::with_constructor(&path) {
            return Value::Constructor(framework);
        }
        let Some((module, name)) = path.rsplit_once('.').filter(|_| path.len() < MAX_NAME_BYTES) else {
            return Value::Unknown;
        };
        self.nested(|modules| modules.load(module).map_or(Value::Unknown, |module| modules.global(module, name)))
    }

    /// Turns the path of an import in `module` into one that starts from the top of the project, if it is found there.
    fn absolute(&self, path: &str, module: usize) -> String {
        let package = self.loaded[module].package.as_str();
        let name = path.trim_start_matches('.');
        let dots = path.len() - name.len();
        let first = name.split('.').next().unwrap_or_default();
        let has_module = |parent: &&str| {
            let path = join(parent, first).replace('.', "/");
            self.folder.has(&format!("{path}.py")) || self.folder.has(&path)
        };
        let parent = match dots {
            0 if Framework::owns(name) => "",
            0 => ["", "src", package].into_iter().find(has_module).unwrap_or_default(),
            _ => (1..dots).fold(package, |package, _| parent_of(package)),
        };
        join(parent, name)
    }

    /// Runs `work`, unless a limit has been reached.
    fn nested(&mut self, work: impl FnOnce(&mut Self) -> Value) -> Value {
        if self.depth == MAX_DEPTH || !self.take_step() {
            return Value::Unknown;
        }
        self.depth += 1;
        let value = work(self);
        self.depth -= 1;
        value
    }

    fn take_step(&mut self) -> bool {
        self.steps_left = self.steps_left.saturating_sub(1);
        self.steps_left > 0
    }
}

fn parent_of(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(parent, _)| parent)
}

fn join(parent: &str, name: &str) -> String {
    format!("{parent}.{name}").trim_matches('.').into()
}
