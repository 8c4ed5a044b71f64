//! Recognizing a Python interpreter, and reading from its file what its frames need.

mod constants;
mod evaluator;
mod inspect;
mod layout;

pub use self::{constants::read_constant, evaluator::evaluator_parts, inspect::inspect};
