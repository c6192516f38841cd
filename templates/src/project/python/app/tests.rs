//! Tests of the ways in which projects spell their apps.

use crate::project::tests::{DEFAULTS, detect_in};

/// Returns the server and the app of the command that a folder gets, or else the whole command.
fn served(files: &[&str]) -> String {
    let command = detect_in(files, &DEFAULTS).unwrap().command.map(|command| command.display()).unwrap_or_default();
    let command = command.replace("exec python3 -m ", "").replace('\'', "");
    command.split(" --").next().unwrap().into()
}

#[test]
fn an_app_is_found_however_its_module_spells_it() {
    for source in [
        "from fastapi import FastAPI as Api\napp = Api()",
        "from fastapi import (\n  Depends,\n  FastAPI,\n)\napp: FastAPI = (\n  FastAPI()\n)",
        "import fastapi\napp = fastapi.FastAPI() if DEBUG else fastapi.FastAPI(docs_url=None)",
        "import os, fastapi as f\napplication = app = f.FastAPI()",
        "from fastapi import *\ntry:\n  app = FastAPI()\nexcept Exception:\n  app = None",
        "import fastapi\nclass Shop(fastapi.FastAPI): pass\napp = Shop()",
        "import fastapi\ndef build(debug):\n  made = fastapi.FastAPI()\n  return made\napp = build(True)",
        "import fastapi, cors\nadmin = fastapi.FastAPI()\ninner = fastapi.FastAPI()\napp = cors.Middleware(inner)",
    ] {
        assert_eq!(served(&[&format!("main.py={source}")]), "uvicorn main:app", "{source}");
    }
}

#[test]
fn what_only_looks_like_an_app_is_not_served() {
    for source in [
        "'''\nfrom flask import Flask\napp = Flask('a')\n'''",
        "from mine import Flask  # not from flask\napp = Flask()",
        "import flask\nif __name__ == '__main__':\n  app = flask.Flask('a')\n  app.run()",
    ] {
        assert_eq!(served(&[&format!("main.py={source}")]), "python3 main.py", "{source}");
    }
}

#[test]
fn an_extension_is_not_taken_for_the_app() {
    assert_eq!(
        served(&["app.py=import flask, orm\ndb = orm.Orm(flask.Flask('a'))\nsite = flask.Flask('b')"]),
        "gunicorn app:site"
    );
}

#[test]
fn an_adapter_is_not_taken_for_the_app() {
    let source = "main.py=import fastapi, mangum\napi = fastapi.FastAPI()\napi = wrap(api)\napp = mangum.Mangum(api)";
    assert_eq!(served(&[source]), "uvicorn main:api");
}

#[test]
fn a_built_node_program_comes_before_the_last_resorts() {
    let package = r#"package.json={"main": "dist/index.js", "scripts": {"build": "tsc"}}"#;
    assert_eq!(served(&[package, "scripts/mock.py=import flask\napp = flask.Flask('a')"]), "node dist/index.js");
}

#[test]
fn a_factory_is_followed_through_the_projects_imports() {
    let files = [
        "wsgi.py=from shop import make\napplication = make('production')",
        "shop/__init__.py=from .web.factory import make",
        "shop/web/factory.py=def make(name):\n  from flask import Flask\n  return Flask(name)",
    ];
    assert_eq!(served(&files), "gunicorn wsgi:application");
}

#[test]
fn a_script_that_starts_a_server_is_not_imported() {
    let files = ["main.py=from app import app\napp.run()", "app.py=import flask\napp = flask.Flask('a')"];
    assert_eq!(served(&files), "gunicorn app:app");
}

#[test]
fn an_app_in_a_file_of_any_name_is_the_last_resort() {
    let hello = "hello.py=import flask\napp = flask.Flask('a')";
    assert_eq!(served(&[hello]), "gunicorn hello:app");
    assert_eq!(served(&[hello, "index.js"]), "node index.js");
}

#[test]
fn the_app_that_a_project_names_comes_first() {
    let two_apps = "import fastapi\napp = fastapi.FastAPI()\npublic = fastapi.FastAPI()";
    let files = [
        &format!("main.py={two_apps}"),
        &format!("a/b/c.py={two_apps}"),
        "pyproject.toml=tool.fastapi.entrypoint = 'a.b.c:public'",
    ];
    assert_eq!(served(&files), "uvicorn a.b.c:public");
}

#[test]
fn a_named_factory_gets_its_arguments() {
    let files = [
        ".flaskenv=export FLASK_APP = \"shop:create_app('a; b')\" # the live one",
        "shop.py=import flask\ndef create_app(config): return flask.Flask(config)",
    ];
    let command = detect_in(&files, &DEFAULTS).unwrap().command.unwrap().display();
    assert!(command.contains(r"gunicorn 'shop:create_app('\''a; b'\'')' "), "{command}");
}

#[test]
fn a_named_app_is_served_even_if_a_library_makes_it() {
    assert_eq!(served(&[".flaskenv=FLASK_APP=site:app", "site.py=import cms\napp = cms.make()"]), "gunicorn site:app");
}

#[test]
fn a_named_module_without_an_app_gives_way_to_one_that_has_it() {
    let files = [
        ".flaskenv=FLASK_APP=shop",
        "shop.py=import flask\ndef create_app(config): return flask.Flask(config)",
        "wsgi.py=import shop\napp = shop.create_app('live')",
    ];
    assert_eq!(served(&files), "gunicorn wsgi:app");
}

#[test]
fn gunicorns_own_settings_are_not_overridden() {
    let files = [
        "app.py=import flask\napp = flask.Flask('a')",
        "gunicorn.conf.py=threads: int = 2\ndef hook():\n  timeout = 5",
    ];
    let command = detect_in(&files, &DEFAULTS).unwrap().command.unwrap().display();
    assert!(command.ends_with("$PORT --preload --timeout 0"), "{command}");
}

#[test]
fn a_go_program_comes_before_an_app_among_its_tools() {
    let files = ["go.mod=module a/web", "main.go=package main", "tools/app.py=import flask\napp = flask.Flask('a')"];
    assert_eq!(served(&files), "/app/bin/web");
}

#[test]
fn circular_and_deeply_nested_code_ends_the_search() {
    let recursive = "main.py=from other import *\ndef f():\n  a = f()\n  b = f()\n  c = f()\n  return f()\napp = f()";
    let nested = format!("other.py=from main import *\nx = {}1{}", "(".repeat(20_000), ")".repeat(20_000));
    assert_eq!(served(&[recursive, &nested]), "python3 main.py");
}
