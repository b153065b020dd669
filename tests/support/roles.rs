//! A database with an owner, and two other roles.

use super::{Server, Shell};

pub fn as_role(server: &Server, role: &str) -> Shell {
    server.with("PGUSER", role).with("PGDATABASE", "app")
}

pub fn with_roles() -> Server {
    let server = Server::start();
    server.sql("CREATE ROLE owner LOGIN; CREATE ROLE odd LOGIN; CREATE ROLE other LOGIN");
    server.sql("CREATE DATABASE app OWNER owner");
    server
}
