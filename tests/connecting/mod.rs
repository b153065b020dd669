//! Finding the primary, and logging in.

mod logins;
mod primary;
mod settings;
mod tls;
