//! Moments in the past, as people type them: `8h`, `03:00`, `yesterday 3pm` or `2026-12-25 03:00`.

use std::time::Duration;

use jiff::{
    Timestamp, ZonedDateTime,
    civil::{self, Date},
    fmt::strtime,
    tz::TimeZone,
};

/// The forms of a time of day, for text in capitals and with no spaces.
const TIMES: &[&str] = &["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%p", "%I:%M%p", "%I%p"];

const HELP: &str = "give an age such as 8h, a time such as 03:00 or \"yesterday 3pm\", or a date such as \"2026-12-25 03:00\"";

/// For clap. Returns nanoseconds since 1970.
pub fn parse(text: &str) -> Result<u64, String> {
    let now = ZonedDateTime::now();
    let moment = parse_at(text, &now)?;
    if moment > now.timestamp() {
        return Err(format!("{} is in the future", local(moment, now.time_zone())));
    }
    u64::try_from(moment.as_nanosecond()).map_err(|_| "that is before 1970".into())
}

/// A time in nanoseconds since 1970, in the user's time zone.
pub fn describe(unix_ns: u64) -> String {
    local(Timestamp::from_nanosecond(unix_ns.into()).unwrap_or_default(), &TimeZone::system())
}

/// A time that may be in a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Time {
    /// So many nanoseconds after it began.
    Since(u64),
    /// In nanoseconds since 1970.
    Unix(u64),
    /// The last time in it that the clock showed this.
    OfDay(String),
    /// Its end.
    End,
}

impl Time {
    /// For clap. A duration counts from the start of the trace, unless it says "ago".
    pub fn parse(text: &str) -> Result<Self, String> {
        const HELP: &str = "give a duration since the trace began such as 90s or 1.5m, a time such as 03:00 or \"yesterday 3pm\", \
                            a date such as \"2026-12-25 03:00\", or an age such as \"5m ago\"";
        let lower = text.trim().trim_start_matches('+').to_lowercase();
        let since =
            humantime::parse_duration(&lower).or_else(|_| humantime::parse_duration(&format!("{lower}s")));
        match (&*lower, since) {
            ("now" | "end", _) => Ok(Self::End),
            ("start", _) => Ok(Self::Since(0)),
            (_, Ok(since)) => {
                since.as_nanos().try_into().map(Self::Since).map_err(|_| "that is too long".into())
            }
            _ if time_of_day(without_utc(&lower.to_uppercase()).0).is_some() => Ok(Self::OfDay(text.into())),
            _ => parse(text).map(Self::Unix).map_err(|why| if why == self::HELP { HELP.into() } else { why }),
        }
    }

    /// In nanoseconds since the start of a trace, whose start and end are in nanoseconds since 1970.
    pub(crate) fn in_trace(&self, started: u64, ended: u64) -> Result<i128, String> {
        let unix = match self {
            &Self::Since(since) => return Ok(since.into()),
            &Self::Unix(time) => time.into(),
            Self::End => ended.into(),
            Self::OfDay(text) => {
                // The second in which it ended is part of it.
                let end = Timestamp::from_nanosecond(i128::from(ended) + 999_999_999).unwrap_or_default();
                parse_at(text, &end.to_zoned_datetime(TimeZone::system()))?.as_nanosecond()
            }
        };
        Ok(unix - i128::from(started))
    }
}

/// Also says whether it ended in the name of that time zone.
fn without_utc(text: &str) -> (&str, bool) {
    text.strip_suffix("UTC").or(text.strip_suffix('Z')).map_or((text, false), |text| (text.trim_end(), true))
}

fn local(moment: Timestamp, zone: &TimeZone) -> String {
    moment.to_zoned_datetime(zone.clone()).strftime("%F %T %Z").to_string()
}

fn parse_at(text: &str, now: &ZonedDateTime) -> Result<Timestamp, String> {
    let text = Vec::from_iter(text.split_whitespace()).join(" ").to_uppercase();
    if text == "NOW" {
        return Ok(now.timestamp());
    }
    if let Some(age) = age(&text) {
        return now.timestamp().checked_sub(age).map_err(|_| "that is too long ago".into());
    }
    if let Ok(moment) = text.parse() {
        return Ok(moment);
    }
    let (text, is_utc) = without_utc(&text);
    let zone = if is_utc { TimeZone::UTC } else { now.time_zone().clone() };
    let today = now.with_time_zone(zone.clone()).date();
    let yesterday = today.yesterday().unwrap_or(today);
    let moment = |date: Date, time| {
        let civil = date.to_datetime(time);
        let twice_or_never =
            |_| format!("the clocks were changed at {civil}. Give it in UTC, or give an age");
        zone.to_ambiguous_timestamp(civil).unambiguous().map_err(twice_or_never)
    };
    if let Some(time) = time_of_day(text) {
        let has_passed = today.to_datetime(time) <= now.with_time_zone(zone.clone()).datetime();
        return moment(if has_passed { today } else { yesterday }, time);
    }
    let named = [("TODAY", today), ("YESTERDAY", yesterday)].into_iter();
    let (date, rest) = (named.filter_map(|(name, date)| Some((date, text.strip_prefix(name)?))).next())
        .or_else(|| Some((Date::strptime("%F", text.get(..10)?.replace('/', "-")).ok()?, &text[10..])))
        .ok_or(HELP)?;
    match rest.trim_start_matches([' ', 'T']) {
        "" => moment(date, civil::Time::midnight()),
        time => moment(date, time_of_day(time).ok_or(HELP)?),
    }
}

fn age(text: &str) -> Option<Duration> {
    // In capitals, an M would be a month.
    humantime::parse_duration(text.trim_end_matches("AGO").trim_start_matches('-').to_lowercase().trim()).ok()
}

fn time_of_day(text: &str) -> Option<civil::Time> {
    let text = text.replace([' ', '\u{202f}'], "").replace("A.M.", "AM").replace("P.M.", "PM");
    TIMES.iter().find_map(|form| strtime::parse(form, &text).and_then(|parsed| parsed.to_time()).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It is 09:30 on 25 October 2026 in Berlin, whose clocks went back from 03:00 to 02:00 that night.
    fn utc(text: &str) -> Result<String, String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2026-10-25T08:30:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(zone);
        parse_at(text, &now).map(|moment| moment.strftime("%d %T").to_string())
    }

    #[test]
    fn takes_ages_times_and_dates_as_people_type_them() {
        for (texts, expected) in [
            (&["now", "0s"][..], "25 08:30:00"),
            (&["8h", " 8H ", "8h ago", "-8h", "8 hours ago", "480m", "7h 60min"], "25 00:30:00"),
            (&["1.5h"], "25 07:00:00"),
            (
                &["04:00", "4:00", "4am", "4 a.m.", "4:00 AM", "04:00:00", "today 4am", "03:00Z", "3am UTC"],
                "25 03:00:00",
            ),
            (
                &["15:00", "3pm", "yesterday 3pm", "2026-10-24 15:00", "2026/10/24 3pm", "2026-10-24T15:00"],
                "24 13:00:00",
            ),
            (
                &[
                    "2026-10-24T13:00:00.000Z",
                    "2026-10-24 22:00+09:00",
                    "20261024T130000.000Z",
                    "2026-10-24 13:00 UTC",
                ],
                "24 13:00:00",
            ),
            (&["yesterday", "2026-10-24"], "23 22:00:00"),
        ] {
            texts.iter().for_each(|text| assert_eq!(utc(text).as_deref(), Ok(expected), "{text}"));
        }
    }

    #[test]
    fn a_time_in_a_trace_counts_from_its_start_or_is_on_its_clock() {
        const SECOND: u64 = 1_000_000_000;
        // An hour, from 23:30 UTC on 1 January 1970.
        let started = 84_600 * SECOND;
        let seconds = |text| {
            Some(Time::parse(text).ok()?.in_trace(started, started + 3600 * SECOND).ok()? / SECOND as i128)
        };
        for text in
            ["90", "90s", " 90S", "+90s", "1.5m", "1m 30s", "90000ms", "23:31:30Z", "1970-01-01 23:31:30 utc"]
        {
            assert_eq!(seconds(text), Some(90), "{text}");
        }
        assert_eq!(["0", "start", "00:10 UTC", "end"].map(seconds), [0, 0, 2400, 3600].map(Some));
        assert!(matches!(Time::parse("5m ago"), Ok(Time::Unix(_))));
        assert!(Time::parse("1,5s").unwrap_err().contains("since the trace began"));
    }

    #[test]
    fn refuses_what_could_mean_two_things() {
        assert!(utc("02:30").unwrap_err().contains("clocks were changed"));
        for text in ["", "3", "11/10/2026", "25:00", "2026-13-01", "2026-10-24 noonish", "lätzte Nächte"] {
            assert_eq!(utc(text), Err(HELP.into()), "{text}");
        }
        assert!(parse("2999-01-01").unwrap_err().ends_with("is in the future"));
    }
}
