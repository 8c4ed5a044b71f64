//! `--config`: a TOML file whose keys become flags, so that the two can't differ in names or in checks.

use std::{
    error::Error,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail, ensure};
use clap::{
    Arg, ArgAction, ArgMatches, Command, CommandFactory, Parser, builder::ValueParser, parser::ValueSource,
};
use toml::de::{DeTable, DeValue};

use super::args::Args;

/// The options that make no sense in the file.
const COMMAND_LINE_ONLY: [&str; 2] = ["config", "check-config"];

/// These exclude each other, so either one on the command line replaces both in the file.
const ALTERNATIVES: [&str; 2] = ["all", "follow_cgroup"];

pub struct Options {
    pub args: Args,
    /// The flags that the file has added to the command line.
    pub from_file: Vec<FileFlag>,
}

/// A flag that a key of the file stands for.
pub struct FileFlag {
    pub word: OsString,
    /// The file and the line.
    pub location: String,
}

/// Parses a command line, together with the file that its `--config` names.
pub fn parse(mut words: Vec<OsString>) -> anyhow::Result<Options> {
    // This first pass ignores errors, because a flag may require another that only the file has.
    let given = Args::command().ignore_errors(true).try_get_matches_from(&words)?;
    let mut from_file = Vec::new();
    if let Some(path) = given.get_one::<PathBuf>("config") {
        let bytes = fs::read(path).with_context(|| format!("can't read {}", path.display()))?;
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text
            .with_context(|| format!("{} is not UTF-8, as TOML must be. Save it as that", path.display()))?;
        from_file = flags_from_file(text.trim_start_matches('\u{feff}'), path, &given)?;
        words.splice(1..1, from_file.iter().map(|flag| flag.word.clone()));
    }
    match (Args::try_parse_from(words), given.get_one::<PathBuf>("config")) {
        (Err(error), Some(path)) if error.use_stderr() => {
            let message = error.to_string();
            let cause = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            bail!(
                "with the keys in {}: {}",
                path.display(),
                Vec::from_iter(cause.split_whitespace()).join(" ")
            )
        }
        (args, _) => Ok(Options { args: args?, from_file }),
    }
}

/// Turns the keys in `text` into flags, apart from those that the command line or the environment has `given`.
fn flags_from_file(text: &str, path: &Path, given: &ArgMatches) -> anyhow::Result<Vec<FileFlag>> {
    let location = |offset: usize| {
        format!(
            "{}, line {}",
            path.display(),
            text.bytes().take(offset).filter(|&it| it == b'\n').count() + 1
        )
    };
    let table = DeTable::parse(text).map_err(|error| {
        anyhow!("{}: this is not TOML: {}", location(error.span().unwrap_or_default().start), error.message())
    })?;
    let is_given = |id: &str| {
        matches!(given.value_source(id), Some(ValueSource::CommandLine | ValueSource::EnvVariable))
    };
    let command = Args::command();
    let mut entries = Vec::from_iter(table.get_ref());
    let mut flags = Vec::new();
    entries.sort_by_key(|(key, _)| key.span().start);
    for (key, value) in entries {
        let at = || location(key.span().start);
        let option = find_option(&command, key.get_ref(), value.get_ref()).with_context(at)?;
        let words = flags_for_key(option, value.get_ref(), path)
            .with_context(|| format!("{}: {}", at(), key.get_ref()))?;
        let id = option.get_id().as_str();
        if !(is_given(id) || ALTERNATIVES.contains(&id) && ALTERNATIVES.into_iter().any(is_given)) {
            flags.extend(words.into_iter().map(|word| FileFlag { word, location: at() }));
        }
    }
    Ok(flags)
}

/// The option that `key` stands for. The error suggests a similar key.
fn find_option<'a>(command: &'a Command, key: &str, value: &DeValue) -> anyhow::Result<&'a Arg> {
    ensure!(
        !matches!(value, DeValue::Table(_)),
        "the file has no sections or tables, such as {key:?}. Put each key at the top"
    );
    let options = || {
        let named = command.get_arguments().filter_map(|option| Some((option.get_long()?, option)));
        named.filter(|(name, _)| !COMMAND_LINE_ONLY.contains(name))
    };
    let similarity = |name: &str| strsim::jaro_winkler(name, &key.to_lowercase().replace('_', "-"));
    match options().max_by(|a, b| similarity(a.0).total_cmp(&similarity(b.0))) {
        Some((name, option)) if name == key => Ok(option),
        Some((name, _)) if similarity(name) > 0.75 => {
            bail!("there is no key {key:?}. Did you mean {name:?}?")
        }
        _ => bail!("there is no key {key:?}. The keys are the options in `memtraced --help`"),
    }
}

/// The flags that give `option` this `value`. A relative path starts from the folder of the configuration `file`.
fn flags_for_key(option: &Arg, value: &DeValue, file: &Path) -> anyhow::Result<Vec<OsString>> {
    let flag = format!("--{}", option.get_long().unwrap_or_default());
    let values = match (option.get_action(), value) {
        (ArgAction::SetTrue, DeValue::Boolean(on)) => return Ok(Vec::from_iter(on.then(|| flag.into()))),
        (ArgAction::SetTrue, _) => bail!("it must be true or false, with no quotes"),
        (ArgAction::Append, DeValue::Array(values)) => values.iter().map(|it| it.get_ref()).collect(),
        _ => vec![value],
    };
    let word = |value: &DeValue| {
        let mut text = OsString::from(match value {
            DeValue::String(text) => text.to_string(),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())?.to_string(),
            DeValue::Float(number) => number.as_str().into(),
            _ => bail!("it takes one string or number"),
        });
        if option.get_value_parser().type_id() == ValueParser::path_buf().type_id() && !text.is_empty() {
            text = file.with_file_name("").join(text).into();
        }
        let mut word = OsString::from(format!("{flag}="));
        word.push(&text);
        check_value(option, &text)?;
        Ok(word)
    };
    values.into_iter().map(word).collect()
}

/// Parses one value on its own, so that an error can be reported with the line of the file that caused it.
fn check_value(option: &Arg, value: &OsString) -> anyhow::Result<()> {
    let alone = Command::new("").arg(Arg::new("value").value_parser(option.get_value_parser().clone()));
    let Err(error) = alone.try_get_matches_from([&"".into(), &"--".into(), value]) else { return Ok(()) };
    let choices = option.get_possible_values();
    let choices: Vec<_> = choices.iter().filter(|it| !it.is_hide_set()).map(|it| it.get_name()).collect();
    match error.source() {
        Some(cause) => bail!("{value:?} is not valid: {cause}"),
        None if choices.is_empty() => bail!("{value:?} is not valid"),
        None => bail!("{value:?} is not valid: use one of {}", choices.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use memtrace_core::HeapMode;

    use super::*;

    fn with(text: &str, flags: &[&str]) -> Result<Args, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        let words = [&["memtraced", "--config", file.path().to_str().unwrap()], flags].concat();
        parse(words.into_iter().map(Into::into).collect())
            .map(|options| options.args)
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn keys_are_flags_and_the_command_line_wins() {
        let text = "\u{feff}all = true\r\nheap = 'sampled'\r\nonly-name = ['a', '-b']\r\nmax-overhead = 2.5\r\n\
                    keep-exited = 1_000\r\nverbose = false\r\nstate-dir = 'state'";
        let args = with(text, &[]).unwrap();
        assert_eq!(
            (args.heap, args.max_overhead, args.keep_exited),
            (Some(HeapMode::Sampled), Some(2.5), 1000)
        );
        assert!(args.all && !args.verbose && args.only_name == ["a", "-b"]);
        assert_eq!(args.state_dir, Some(std::env::temp_dir().join("state")));
        let args = with(text, &["--only-name=c", "--heap=off", "--", "ls", "--all"]).unwrap();
        assert!(
            args.heap == Some(HeapMode::Off) && args.only_name == ["c"] && args.command == ["ls", "--all"]
        );
        assert!(with(include_str!("../../../packaging/memtraced.toml"), &[]).unwrap().all);
    }

    #[test]
    fn a_mistake_gets_its_line_and_what_to_do() {
        for (line, advice) in [
            ("state_dir = 'x'", "Did you mean \"state-dir\"?"),
            ("metircs = 1", "Did you mean \"metrics\"?"),
            ("zzz = 1", "--help"),
            ("[network]", "no sections"),
            ("heap = 'fast'", "off, sampled, exact"),
            ("heap = ['off']", "one string"),
            ("max-memory = 5", "at least 64 MB"),
            ("verbose = 'yes'", "true or false"),
            ("heap = off", "not TOML"),
            ("all = false", "duplicate"),
        ] {
            let message = with(&format!("# é\nall = true\n{line}\n"), &[]).err().unwrap();
            assert!(message.contains(", line 3: ") && message.contains(advice), "{message}");
        }
    }
}
