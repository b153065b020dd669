//! clap's errors, as one line each.

use anyhow::anyhow;
use clap::CommandFactory;
use clap::error::{ContextKind, ErrorKind};

use super::args::Args;
use crate::model::text::{fit, without_password};

/// clap's own layout quotes arguments unescaped, over several lines.
pub fn one_line(error: &clap::Error) -> anyhow::Error {
    let part = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let option = part(ContextKind::InvalidArg);
    let hint = match (
        std::error::Error::source(error),
        error.get(ContextKind::ValidValue),
        error.get(ContextKind::SuggestedArg),
    ) {
        (Some(cause), ..) => cause.to_string(),
        (_, Some(values), _) if !values.to_string().is_empty() => format!("choose from {values}"),
        (.., Some(_)) => format!("did you mean --{}?", most_similar(&option)),
        _ => "try pglock --help".into(),
    };
    anyhow!(match (error.kind(), part(ContextKind::InvalidValue)) {
        (ErrorKind::UnknownArgument, _) => format!("unknown option {option}; {hint}"),
        (ErrorKind::InvalidValue, value) if value.is_empty() => {
            format!("{option} needs a value; {hint}")
        }
        (ErrorKind::InvalidValue | ErrorKind::ValueValidation, value) => {
            format!("bad value '{}' for {option}: {hint}", fit(&without_password(&value), 40))
        }
        (kind, _) => format!("{kind} {option}; {hint}").replace(" ;", ";"),
    })
}

/// Of two options that are equally near, clap would not prefer the one that starts the same way.
fn most_similar(typed: &str) -> String {
    let similarity = |long: &&str| strsim::jaro_winkler(typed.trim_start_matches('-'), long);
    let definition = Args::command();
    let longs = definition.get_arguments().filter_map(clap::Arg::get_long);
    longs
        .max_by(|left, right| similarity(left).total_cmp(&similarity(right)))
        .unwrap_or_default()
        .into()
}
