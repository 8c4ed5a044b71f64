//! Reading a demangled function's name for whose code it is: its namespace, crate or package.

/// The C++ and Rust standard libraries' namespaces, and the crates that Rust's is built from.
const STANDARD: &[&str] = &[
    "std::",
    "__gnu_cxx::",
    "__cxxabiv1::",
    "operator new",
    "alloc::",
    "hashbrown::",
    "__rust_",
    "__rustc",
    "__rdl_",
];

/// The modules of Rust's `core` that can be on the way to an allocation. C++ programs have a `core::` of their own.
const CORE_MODULES: &[&str] = &[
    "alloc", "array", "bool", "cell", "clone", "convert", "default", "fmt", "future", "hash", "iter", "mem",
    "ops", "option", "panic", "pin", "ptr", "result", "slice", "str",
];

/// The characters that are in no brackets, and the outermost opening brackets, with their places.
fn outside_brackets(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut depth = 0_usize;
    text.char_indices().filter(move |&(at, letter)| {
        let was_outside = depth == 0;
        match letter {
            '<' | '(' | '[' => depth += 1,
            '>' if text[..at].ends_with('-') => {}
            '>' | ')' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        was_outside
    })
}

/// The name from its outermost namespace on. C++ templates and Java methods have their return type before that.
pub fn without_return_type(name: &str) -> &str {
    let mut start = 0;
    for (at, letter) in outside_brackets(name) {
        let word = &name[start..at];
        match letter {
            // What follows an operator can be any bracket or word.
            _ if word.ends_with("operator") => break,
            ' ' if !name[at + 1..].starts_with('(') || name[at + 1..].starts_with("(anonymous") => {
                start = at + 1
            }
            '(' if !word.is_empty() && !word.starts_with("decltype") => break,
            _ => {}
        }
    }
    &name[start..]
}

/// A perf map's name without the tier of compilation, which V8 puts first: `JS:~f a.js:1` becomes `JS:*f a.js:1`. `None`
/// if the name is not V8's.
pub fn without_tier(name: &str) -> Option<&str> {
    let (kind, rest) = name.split_once(':')?;
    let is_script =
        matches!(kind, "JS" | "LazyCompile" | "Function" | "InterpretedFunction") && !rest.starts_with(':');
    is_script.then(|| rest.trim_start_matches(['~', '^', '+', '*', '\'']))
}

/// The paths that say whose function it is. Rust's `<Type as Trait>::method` has two, unless one is like `T` or `str`.
fn owners(name: &str) -> Vec<&str> {
    let Some(inner) = name.strip_prefix('<') else { return vec![without_return_type(name)] };
    let between = outside_brackets(inner).map(|(at, _)| at).find(|&at| inner[at..].starts_with(" as "));
    let paths = [Some(inner), between.map(|at| &inner[at + " as ".len()..])].into_iter().flatten();
    let paths = paths.map(|path| path.trim_start_matches(['&', '[', '(']));
    let paths = paths.map(|path| path.trim_start_matches("mut ").trim_start_matches("dyn "));
    paths.filter(|path| path.split([' ', '<', '>']).next().is_some_and(|it| it.contains("::"))).collect()
}

/// Whether the function is of the C++ or the Rust standard library.
pub fn is_standard(name: &str) -> bool {
    owners(name).into_iter().all(|path| {
        let module = path.strip_prefix("core::").and_then(|rest| rest.split_once("::"));
        STANDARD.iter().any(|start| path.starts_with(start))
            || module.is_some_and(|(module, _)| CORE_MODULES.contains(&module))
    })
}

/// Whether the function is in this Rust crate.
pub fn is_in_crate(name: &str, wanted: &str) -> bool {
    owners(name).into_iter().any(|path| path.strip_prefix(wanted).is_some_and(|rest| rest.starts_with("::")))
}

/// Whether it is named like `xmalloc`, `os::malloc` or `zcalloc_usable`, and so allocates for its caller.
pub fn is_wrapper(name: &str) -> bool {
    let name = without_return_type(name).split(['(', '<']).next().unwrap_or_default().to_ascii_lowercase();
    ["malloc", "calloc", "realloc", "allocateheap"].iter().any(|word| name.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_libraries_are_known_in_every_form_of_name() {
        for name in [
            "void std::vector<int, std::allocator<int> >::_M_realloc_insert<int const&>(int const&)",
            "std::pair<Key, bool> std::_Hashtable<Key, Key>::_M_emplace<Key&>(Key&)",
            "Session* std::__new_allocator<Session>::allocate(unsigned long)",
            "unsigned char* __gnu_cxx::new_allocator<char>::allocate<char>(unsigned long)",
            "decltype (f({parm#1})) std::__invoke<F>(F&&)",
            "std::__detail::_Map_base<int, int>::operator[](int const&)",
            "std::basic_ostream<char>& std::operator<< <char>(std::basic_ostream<char>&, char const*)",
            "operator new[](unsigned long)",
            "hashbrown::raw::RawTable<T,A>::reserve_rehash",
            "<hashbrown::raw::RawTable<(u64, app::Row)>>::reserve_rehash",
            "<alloc::vec::Vec<T> as core::iter::traits::collect::FromIterator<T>>::from_iter",
            "<u8 as alloc::vec::spec_from_elem::SpecFromElem>::from_elem",
            "<&mut W as core::fmt::Write>::write_str",
            "<alloc::boxed::Box<dyn Fn() -> u8> as core::ops::function::Fn<A>>::call",
            "<[u8]>::to_vec",
            "alloc::slice::<impl [T]>::repeat",
            "core::option::Option<T>::map_or_else",
            "__rustc::__rust_alloc",
        ] {
            assert!(is_standard(name), "{name}");
        }
    }

    #[test]
    fn a_function_that_only_mentions_them_is_not_theirs() {
        for name in [
            "std::vector<int, std::allocator<int> > load<int>(std::string const&)",
            "std::string (anonymous namespace)::render<Page>(Page&)",
            "std::ostream& operator<< <Row>(std::ostream&, Table<Row> const&)",
            "Cache::put(std::string) const",
            "core::Engine::start()",
            "<app::Row as core::clone::Clone>::clone",
            "<alloc::vec::Vec<u8> as app::Encode>::encode",
            "<T as serde::de::Visitor>::visit_str",
            "main",
        ] {
            assert!(!is_standard(name), "{name}");
        }
    }
}
