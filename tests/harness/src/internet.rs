//! A stand-in for the internet: mock upstreams on loopback, and the settings that route a server's gateway to them.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;

use crate::{Server, Upstream};

type Authority = CertifiedIssuer<'static, KeyPair>;

/// Some upstreams, which sandboxes reach as `NAME.mock.test` on the ports 443 and 80. `internet["NAME"]` returns one.
pub struct Internet {
    upstreams: HashMap<&'static str, Arc<Upstream>>,
    /// The folder that every upstream serves as `/files/`.
    pub files: PathBuf,
    /// The certificate of the authority that signed the upstreams' certificates.
    pub authority: PathBuf,
    /// More lines for the `[gateway]` table of the server's settings.
    pub settings: String,
    /// The lines of the `[gateway.hosts]` table.
    pub routes: String,
    issuer: Authority,
    runtime: tokio::runtime::Runtime,
}

impl std::ops::Index<&str> for Internet {
    type Output = Upstream;

    fn index(&self, name: &str) -> &Upstream {
        &self.upstreams[name]
    }
}

impl Internet {
    /// Starts an upstream for each name, and keeps their files in the folder of `server`.
    ///
    /// Two names are special. Only `h2` offers HTTP/2, and `untrusted` has a certificate for another host.
    pub fn new(server: &Server, names: &[&'static str]) -> Self {
        Self::on("127.0.0.1", server, names)
    }

    /// Does the same as [`Self::new`], on another address of this machine.
    pub fn on(address: &str, server: &Server, names: &[&'static str]) -> Self {
        let issuer = new_authority();
        let authority = server.root.path().join("mock-ca.pem");
        fs::write(&authority, issuer.pem()).unwrap();
        let files = server.root.path().join("files");
        fs::create_dir(&files).unwrap();

        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let mut upstreams = HashMap::new();
        let mut routes = String::new();
        for &name in names {
            let listener = runtime.block_on(TcpListener::bind((address, 0))).unwrap();
            let port = listener.local_addr().unwrap().port();
            let upstream = Arc::new(Upstream::new(port, files.clone()));
            runtime.spawn(upstream.clone().accept_connections(listener, tls_acceptor(name, &issuer)));
            upstreams.insert(name, upstream);
            for public_port in [443, 80] {
                routes += &format!("'{name}.mock.test:{public_port}' = '{address}:{port}'\n");
            }
        }
        Self { upstreams, files, authority, settings: String::new(), routes, issuer, runtime }
    }

    /// Lets sandboxes reach a plain HTTP server on loopback as `https://NAME.mock.test`. Call this before `connect`.
    pub fn add_tls_in_front_of(&mut self, name: &str, address: &str) {
        let listener = self.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        self.routes += &format!("'{name}.mock.test:443' = '{}'\n", listener.local_addr().unwrap());
        let tls = tls_acceptor(name, &self.issuer);
        let address = address.to_owned();
        self.runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(relay(socket, tls.clone(), address.clone()));
            }
        });
    }

    /// Starts `server` with a gateway that trusts these upstreams and routes to them.
    pub fn connect<'a>(&self, server: &'a mut Server) -> &'a mut Server {
        let Self { settings, routes, .. } = self;
        let config = format!("[gateway]\nextra_roots = ['mock-ca.pem']\n{settings}\n[gateway.hosts]\n{routes}");
        fs::write(server.root.path().join("server.toml"), config).unwrap();
        server.set_variable("HEARTH_CONFIG", "server.toml").start()
    }
}

async fn relay(socket: TcpStream, tls: TlsAcceptor, address: String) -> std::io::Result<()> {
    socket.set_nodelay(true)?;
    let mut server = TcpStream::connect(address).await?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut tls.accept(socket).await?, &mut server).await.map(drop)
}

fn new_authority() -> Authority {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "mock authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

fn tls_acceptor(upstream_name: &str, issuer: &Authority) -> TlsAcceptor {
    let host = if upstream_name == "untrusted" { "another.test" } else { "*.mock.test" };
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([host.into()]).unwrap().signed_by(&key, issuer).unwrap();

    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into()))
        .unwrap();
    if upstream_name == "h2" {
        config.alpn_protocols.push(b"h2".into());
    }
    config.alpn_protocols.push(b"http/1.1".into());
    Arc::new(config).into()
}
