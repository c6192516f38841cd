//! The web frameworks whose apps are recognized.

/// How a web server calls an app.
#[derive(Clone, Copy)]
pub enum Interface {
    Asgi,
    Wsgi,
}

pub struct Framework {
    /// Its name, both for an import and for pip.
    pub package: &'static str,
    /// How the dotted path of the class or function that makes an app ends.
    constructor: &'static str,
    pub interface: Interface,
}

const FRAMEWORKS: &[Framework] = &[
    Framework { package: "apiflask", constructor: ".APIFlask", interface: Interface::Wsgi },
    Framework { package: "asgiref", constructor: ".WsgiToAsgi", interface: Interface::Asgi },
    Framework { package: "blacksheep", constructor: ".Application", interface: Interface::Asgi },
    Framework { package: "bottle", constructor: ".Bottle", interface: Interface::Wsgi },
    Framework { package: "bottle", constructor: ".default_app", interface: Interface::Wsgi },
    Framework { package: "channels", constructor: ".ProtocolTypeRouter", interface: Interface::Asgi },
    Framework { package: "django", constructor: ".get_asgi_application", interface: Interface::Asgi },
    Framework { package: "django", constructor: ".get_wsgi_application", interface: Interface::Wsgi },
    Framework { package: "falcon", constructor: ".asgi.App", interface: Interface::Asgi },
    Framework { package: "falcon", constructor: ".App", interface: Interface::Wsgi },
    Framework::FASTAPI,
    Framework::FLASK,
    Framework { package: "litestar", constructor: ".Litestar", interface: Interface::Asgi },
    Framework { package: "quart", constructor: ".Quart", interface: Interface::Asgi },
    Framework { package: "starlette", constructor: ".Starlette", interface: Interface::Asgi },
];

impl Framework {
    pub const FASTAPI: Self = Self { package: "fastapi", constructor: ".FastAPI", interface: Interface::Asgi };
    pub const FLASK: Self = Self { package: "flask", constructor: ".Flask", interface: Interface::Wsgi };

    /// Returns the framework whose apps are made by what has this dotted path.
    pub fn with_constructor(path: &str) -> Option<&'static Self> {
        Self::all_for(path).find(|framework| path.ends_with(framework.constructor))
    }

    /// Returns whether a dotted path leads into a framework.
    pub fn owns(path: &str) -> bool {
        Self::all_for(path).next().is_some()
    }

    fn all_for(path: &str) -> impl Iterator<Item = &'static Self> {
        FRAMEWORKS.iter().filter(move |framework| path.split('.').next() == Some(framework.package))
    }
}
