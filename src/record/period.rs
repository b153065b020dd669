//! The periods of `--once-per`, and the ID of each: an ISO 8601 interval such as `2026-12-29/P1D`.
//!
//! Hosts on different versions must work out the same ID, so no spelling here may change.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};

use crate::duration;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// What humantime makes of `1month`.
const MONTH: i64 = 2_630_016;
/// Most schedules sit on a period's boundary, and timers fire early by up to about this.
const EARLIEST_CALL: Duration = Duration::from_secs(10);

/// A regular expression for the IDs of periods. The view `expired_runs` has the same one.
pub const ID_PATTERN: &str = "^[0-9]{4}-[0-9]{2}-[0-9]{2}(T[0-9:]+Z?)?/P(1[DWM]|T[0-9]{1,5}[HMS])$";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    /// A number that divides a day, and is less.
    Seconds(i64),
    Day {
        begins_at: Time,
    },
    Week,
    Month,
}

/// The period that a call is taken for.
pub struct CurrentPeriod {
    pub id: String,
    pub previous_id: String,
    /// How long it is until it begins, for a call that has come a little early.
    pub begins_in: Duration,
    pub ends_in: Duration,
}

impl Period {
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(length) = length_of_word(text) {
            bail!("write {length}");
        }
        let Some((length, time)) = text.split_once('@') else {
            return Self::of_length(duration::parse(text)?);
        };
        ensure!(
            matches!(Self::parse(length)?, Self::Day { .. }),
            "only a day can begin at another time, as in 1d@22:00"
        );
        let begins_at = Time::strptime("%H:%M", time.trim())
            .ok()
            .context("expected a time from 00:00 to 23:59 after the @")?;
        Ok(Self::Day { begins_at })
    }

    fn of_length(length: Duration) -> Result<Self> {
        let seconds = length.as_secs() as i64;
        let is_whole = seconds > 0 && length.subsec_nanos() == 0;
        if is_whole && seconds == DAY {
            Ok(Self::Day {
                begins_at: Time::midnight(),
            })
        } else if is_whole && DAY % seconds == 0 {
            Ok(Self::Seconds(seconds))
        } else if is_whole && seconds == 7 * DAY {
            Ok(Self::Week)
        } else if is_whole && seconds == MONTH {
            Ok(Self::Month)
        } else {
            bail!("a period must divide a day (15m, 6h, 1d), or be 1w or 1month")
        }
    }

    /// By the length that an ID ends with.
    pub fn of_id(id: &str) -> Option<Self> {
        match id.split_once("/P")?.1 {
            "1M" => Some(Self::Month),
            length => Self::parse(&length.trim_start_matches('T').to_lowercase()).ok(),
        }
    }

    /// The longest of its kind, apart from a change of the clocks.
    pub fn length(self) -> Duration {
        Duration::from_secs(match self {
            Self::Seconds(seconds) => seconds,
            Self::Day { .. } => DAY,
            Self::Week => 7 * DAY,
            Self::Month => 31 * DAY,
        } as u64)
    }

    /// How long after one run's start the next is overdue.
    pub fn overdue_after(self) -> Duration {
        let minute = Duration::from_secs(60);
        let margin = (self.length() / 10).clamp(minute, 30 * minute);
        let change_of_clocks = if self.is_local() {
            60 * minute
        } else {
            Duration::ZERO
        };
        self.length() + margin + change_of_clocks
    }

    /// By this host's clock.
    pub fn current(self) -> Result<CurrentPeriod> {
        Ok(self.at(Timestamp::now(), &self.time_zone()?))
    }

    fn at(self, now: Timestamp, zone: &TimeZone) -> CurrentPeriod {
        let start_at = |time: Timestamp| self.start(zone.to_datetime(time));
        let start = start_at(now + EARLIEST_CALL.min(self.length() / 10));
        // Periods begin on a whole second.
        let mut begins_at = now;
        while start_at(begins_at) != start {
            begins_at += SignedDuration::from_nanos(i64::from(
                1_000_000_000 - begins_at.subsec_nanosecond(),
            ));
        }
        let end = match self {
            Self::Seconds(length) => start + length.seconds(),
            Self::Day { .. } => start + 1.day(),
            Self::Week => start + 1.week(),
            Self::Month => start + 1.month(),
        };
        let end = zone.to_timestamp(end).unwrap_or(now);
        CurrentPeriod {
            ends_in: end.duration_since(now).try_into().unwrap_or_default(),
            id: self.spell(start),
            previous_id: self.spell(self.start(start - 1.second())),
            begins_in: begins_at.duration_since(now).unsigned_abs(),
        }
    }

    /// A long period follows the local clock, as cron does. A short one cannot, since that clock
    /// repeats an hour each autumn.
    fn is_local(self) -> bool {
        !matches!(self, Self::Seconds(..=HOUR))
    }

    fn time_zone(self) -> Result<TimeZone> {
        let named = env::var_os("TZ").map(|name| name.to_string_lossy().into_owned());
        let name = named
            .as_deref()
            .map(|name| name.trim().trim_start_matches(':'));
        // An image may have no zone files.
        if !self.is_local() || matches!(name, Some("UTC" | "Etc/UTC")) {
            return Ok(TimeZone::UTC);
        }
        match (TimeZone::try_system(), name) {
            (Ok(zone), _) => Ok(zone),
            (Err(_), Some(name)) => {
                bail!(
                    "TZ names the unknown time zone {name}; check its spelling, or install tzdata"
                )
            }
            // As for cron, a host with no time zone is on UTC.
            (Err(_), None) => Ok(TimeZone::UTC),
        }
    }

    /// When the period began that the clock is in.
    fn start(self, clock: DateTime) -> DateTime {
        let date = clock.date();
        match self {
            Self::Seconds(length) => {
                let since_midnight = clock.duration_since(clock.start_of_day()).as_secs();
                clock.start_of_day() + (since_midnight - since_midnight % length).seconds()
            }
            Self::Day { begins_at } if clock.time() < begins_at => {
                (date - 1.day()).to_datetime(begins_at)
            }
            Self::Day { begins_at } => date.to_datetime(begins_at),
            Self::Week => (date - date.weekday().to_monday_zero_offset().days()).into(),
            Self::Month => date.first_of_month().into(),
        }
    }

    fn spell(self, start: DateTime) -> String {
        let date = start.date();
        let length = match self {
            Self::Month => return format!("{date}/P1M"),
            Self::Week => return format!("{date}/P1W"),
            Self::Day { .. } => return format!("{date}/P1D"),
            Self::Seconds(length) => length,
        };
        let mut time = format!("{:02}:{:02}", start.hour(), start.minute());
        if !self.is_local() {
            time += &format!(":{:02}Z", start.second());
        }
        if length % HOUR == 0 {
            format!("{date}T{time}/PT{}H", length / HOUR)
        } else if length % 60 == 0 {
            format!("{date}T{time}/PT{}M", length / 60)
        } else {
            format!("{date}T{time}/PT{length}S")
        }
    }
}

fn length_of_word(word: &str) -> Option<&'static str> {
    match word.trim().to_ascii_lowercase().as_str() {
        "hourly" => Some("1h"),
        "daily" | "nightly" => Some("1d"),
        "weekly" => Some("1w"),
        "monthly" => Some("1month"),
        _ => None,
    }
}

/// What to give `--once-per`, if this ID of `--once` was meant for that. A number has no unit.
pub fn meant_length(id: &str) -> Option<&str> {
    let is_length = id.parse::<f64>().is_err() && Period::parse(id).is_ok();
    length_of_word(id).or(is_length.then_some(id))
}

/// For a period that `--once` names. Any other spelling would be another ID, and run the job again.
pub fn check_named(id: &str) -> Result<()> {
    let start = id.split_once("/P").and_then(|(start, _)| {
        let start = start.trim_end_matches('Z');
        start
            .parse::<DateTime>()
            .or(start.parse::<Date>().map(DateTime::from))
            .ok()
    });
    let (Some(period), Some(start)) = (Period::of_id(id), start) else {
        bail!(
            "it has the form of a period, and is none that --once-per makes; --history shows those"
        );
    };
    let spelling = period.spell(period.start(start));
    ensure!(id == spelling, "--once-per spells that period {spelling}");
    let now = period.time_zone()?.to_datetime(Timestamp::now());
    ensure!(
        start <= now,
        "that period is in the future, and its run would be skipped"
    );
    Ok(())
}

/// Whether the record could take this ID for a period's. It is true of all that match
/// [`ID_PATTERN`].
pub fn may_be_id(id: &str) -> bool {
    let Some((start, length)) = id.split_once("/P") else {
        return false;
    };
    let is_date = start.get(4..5) == Some("-") && start.get(7..8) == Some("-");
    is_date
        && start
            .chars()
            .all(|c| c.is_ascii_digit() || "-T:Z".contains(c))
        && length
            .chars()
            .all(|c| c.is_ascii_digit() || "DWTHMS".contains(c))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn helsinki() -> TimeZone {
        TimeZone::posix("EET-2EEST,M3.5.0/3,M10.5.0/4").unwrap()
    }

    impl Period {
        fn id(self, now: Timestamp, zone: &TimeZone) -> String {
            self.call(now, zone).id
        }

        fn call(self, now: Timestamp, zone: &TimeZone) -> CurrentPeriod {
            let zone = if self.is_local() {
                zone.clone()
            } else {
                TimeZone::UTC
            };
            self.at(now, &zone)
        }
    }

    #[test]
    fn a_call_just_before_a_period_waits_for_it() {
        for (text, now, id, previous, millis) in [
            (
                "1d",
                "12-31T21:59:58.25",
                "2027-01-01/P1D",
                "2026-12-31/P1D",
                1750,
            ),
            (
                "1d",
                "12-31T21:59:49",
                "2026-12-31/P1D",
                "2026-12-30/P1D",
                0,
            ),
            (
                "1d@22:00",
                "12-31T19:59:51",
                "2026-12-31/P1D",
                "2026-12-30/P1D",
                9000,
            ),
            (
                "1month",
                "02-28T21:59:55",
                "2026-03-01/P1M",
                "2026-02-01/P1M",
                5000,
            ),
            (
                "20",
                "01-01T00:00:17",
                "2026-01-01T00:00:00Z/PT20S",
                "2025-12-31T23:59:40Z/PT20S",
                0,
            ),
            (
                "20",
                "01-01T00:00:18",
                "2026-01-01T00:00:20Z/PT20S",
                "2026-01-01T00:00:00Z/PT20S",
                2000,
            ),
            // The clocks skip from 03:00 to 04:00.
            (
                "1d@03:30",
                "03-29T00:59:57",
                "2026-03-29/P1D",
                "2026-03-28/P1D",
                3000,
            ),
        ] {
            let now = format!("2026-{now}Z").parse().unwrap();
            let call = Period::parse(text).unwrap().call(now, &helsinki());
            assert_eq!(
                (&*call.id, &*call.previous_id, call.begins_in.as_millis()),
                (id, previous, millis)
            );
        }
    }

    #[test]
    fn only_our_own_spelling_names_a_period() {
        for id in [
            "2020-01-06/P1W",
            "2020-02-01/P1M",
            "2020-01-01T01:30/PT90M",
            "2020-01-01T23:35:00Z/PT5M",
        ] {
            check_named(id).unwrap();
        }
        for (id, cause) in [
            ("2020-01-07/P1W", "2020-01-06/P1W"),
            ("2020-01-01/PT24H", "2020-01-01/P1D"),
            ("2020-01-01T00:00/P1D", "2020-01-01/P1D"),
            ("2020-01-01T23:00/PT60M", "2020-01-01T23:00:00Z/PT1H"),
            ("2020-02-30/P1D", "is none"),
            ("2020-01-01/P2D", "is none"),
            ("2020-01-01/P", "is none"),
            ("9999-12-31/P1D", "future"),
            ("0000-01-01/P1W", "spells"),
        ] {
            let error = check_named(id).unwrap_err().to_string();
            assert!(error.contains(cause), "{id}: {error}");
        }
    }

    #[test]
    fn vectors() {
        // A Friday, at 01:37:45 in Helsinki.
        let now = "2026-12-31T23:37:45Z".parse().unwrap();
        for (text, expected) in [
            ("20", "2026-12-31T23:37:40Z/PT20S"),
            ("5m", "2026-12-31T23:35:00Z/PT5M"),
            ("60m", "2026-12-31T23:00:00Z/PT1H"),
            ("90m", "2027-01-01T01:30/PT90M"),
            ("6h", "2027-01-01T00:00/PT6H"),
            ("24h", "2027-01-01/P1D"),
            ("1d", "2027-01-01/P1D"),
            ("1d@22:00", "2026-12-31/P1D"),
            ("1d@01:30", "2027-01-01/P1D"),
            ("7d", "2026-12-28/P1W"),
            ("1month", "2027-01-01/P1M"),
        ] {
            let id = Period::parse(text).unwrap().id(now, &helsinki());
            assert_eq!(id, expected);
            assert!(may_be_id(&id));
        }
    }

    #[test]
    fn other_lengths_are_refused() {
        for text in [
            "0", "7m", "1.5", "500ms", "2d", "30d", "2w", "2months", "1y", "1w@22:00", "1d@24:00",
            "1d@", "1d@22",
        ] {
            assert!(Period::parse(text).is_err(), "{text}");
        }
    }

    /// cron fires whenever the local clock shows a multiple of the period, plus any offset.
    #[test]
    fn through_a_year_each_firing_has_a_period_of_its_own() {
        let zone = helsinki();
        let first = "2026-01-01T00:00:00Z".parse::<Timestamp>().unwrap();
        for (minutes, offset) in [
            (30, 0),
            (60, 30),
            (120, 0),
            (360, 120),
            (1440, 120),
            (1440, 0),
        ] {
            let period = Period::parse(&format!("{minutes}m")).unwrap();
            let mut ids = HashSet::new();
            for step in 0..365 * 48 {
                let now = first + (step * 30).minutes();
                let local = zone.to_datetime(now);
                if (i64::from(local.hour()) * 60 + i64::from(local.minute())) % minutes == offset {
                    assert!(ids.insert(period.id(now, &zone)), "{minutes} {now}");
                }
            }
            assert_eq!(ids.len() as i64, 365 * 1440 / minutes);
        }
    }

    #[test]
    fn an_hour_that_the_clock_repeats_is_in_one_day() {
        let ids = ["2026-10-25T00:30:00Z", "2026-10-25T01:30:00Z"].map(|now| {
            Period::parse("1d")
                .unwrap()
                .id(now.parse().unwrap(), &helsinki())
        });
        assert_eq!(ids, ["2026-10-25/P1D", "2026-10-25/P1D"]);
    }
}
