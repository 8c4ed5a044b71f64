//! Collecting the paths that one module's source names: in `use` trees, in code, and in the arguments of macros.

use std::fmt;

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use syn::{Ident, UseTree, ext::IdentExt, visit::Visit};

/// A path as it is written, such as `super::access::Caller`.
#[derive(Clone, Default)]
pub struct SourcePath {
    pub segments: Vec<String>,
    /// The line of the last segment.
    pub line: usize,
}

impl SourcePath {
    fn join(&self, segment: &Ident) -> Self {
        let mut segments = self.segments.clone();
        // In `use a::{self}`, `self` is `a`.
        if segment != "self" || segments.is_empty() {
            segments.push(segment.unraw().to_string());
        }
        Self { segments, line: segment.span().start().line }
    }
}

impl fmt::Display for SourcePath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.segments.join("::"))
    }
}

#[derive(Default)]
pub struct Paths {
    /// Every path, with those of the imports.
    pub all: Vec<SourcePath>,
    /// Each name that a `use` brings in. One inside a function is taken to hold for the whole module.
    pub imports: Vec<(String, SourcePath)>,
    /// The `a::b` of each `use a::b::*`.
    pub globs: Vec<SourcePath>,
}

impl Paths {
    fn add_import(&mut self, name: String, path: SourcePath) {
        self.all.push(path.clone());
        self.imports.push((name, path));
    }

    fn add_use_tree(&mut self, prefix: &SourcePath, tree: &UseTree) {
        match tree {
            UseTree::Path(tree) => self.add_use_tree(&prefix.join(&tree.ident), &tree.tree),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add_use_tree(prefix, tree)),
            UseTree::Name(leaf) => {
                let path = prefix.join(&leaf.ident);
                self.add_import(path.segments.last().cloned().unwrap_or_default(), path);
            }
            UseTree::Rename(leaf) => {
                self.add_import(leaf.rename.unraw().to_string(), prefix.join(&leaf.ident))
            }
            UseTree::Glob(_) => {
                self.all.push(prefix.clone());
                self.globs.push(prefix.clone());
            }
        }
    }

    /// A macro's arguments need not be Rust, so any names that are joined by `::` count as a path.
    fn add_tokens(&mut self, prefix: &SourcePath, tokens: TokenStream) {
        let tokens = Vec::from_iter(tokens);
        let mut rest = &tokens[..];
        while let [first, tail @ ..] = rest {
            rest = match (first, tail) {
                // A field or a method.
                (TokenTree::Punct(dot), [TokenTree::Ident(_), tail @ ..])
                    if dot.as_char() == '.' && after_separator(tail).is_none() =>
                {
                    tail
                }
                (TokenTree::Ident(name), _) => self.add_path_in_tokens(prefix.join(name), tail),
                (TokenTree::Group(group), _) => {
                    self.add_tokens(prefix, group.stream());
                    tail
                }
                _ => tail,
            };
        }
    }

    /// Adds the path that begins with `start` and goes on in `tokens`. Returns the tokens after it.
    fn add_path_in_tokens<'a>(&mut self, start: SourcePath, tokens: &'a [TokenTree]) -> &'a [TokenTree] {
        match after_separator(tokens) {
            Some([TokenTree::Ident(name), tail @ ..]) => self.add_path_in_tokens(start.join(name), tail),
            Some([TokenTree::Group(group), tail @ ..]) if group.delimiter() == Delimiter::Brace => {
                self.add_tokens(&start, group.stream());
                tail
            }
            _ => {
                self.all.push(start);
                tokens
            }
        }
    }
}

/// What follows, if `tokens` begin with `::`.
fn after_separator(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    match tokens {
        [TokenTree::Punct(a), TokenTree::Punct(b), tail @ ..] if [a.as_char(), b.as_char()] == [':'; 2] => {
            Some(tail)
        }
        _ => None,
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use_tree(&SourcePath::default(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.all
            .push(path.segments.iter().fold(SourcePath::default(), |start, next| start.join(&next.ident)));
        // Its generic arguments have paths of their own.
        syn::visit::visit_path(self, path);
    }

    /// The arguments of a macro or of an attribute.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        self.add_tokens(&SourcePath::default(), tokens.clone());
    }
}
