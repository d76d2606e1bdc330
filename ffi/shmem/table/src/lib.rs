//! OpenSHMEM's API as data. Each family in `calls` is repeated for a set of `types`, and the result is written
//! out twice: as [`c`] headers, and as [`rust`] entry points.

#![forbid(unsafe_code)]

pub mod c;
mod calls;
pub mod rust;
mod types;

use calls::Family;
use types::Type;

/// A parameter or a result: `const $T *source` has the base `$T`.
#[derive(Clone, Copy)]
struct Declaration {
    is_const: bool,
    base: &'static str,
    is_pointer: bool,
    name: &'static str,
}

impl Declaration {
    fn parse(text: &'static str) -> Self {
        let (kind, name) = text.split_at(text.rfind([' ', '*']).map_or(0, |last| last + 1));
        let base = kind.trim_start_matches("const ").trim_end_matches([' ', '*']);
        Self { is_const: kind.starts_with("const "), base, is_pointer: kind.ends_with('*'), name }
    }
}

/// One function of a family.
struct Function {
    family: &'static Family,
    element: &'static Type,
    takes_context: bool,
    name: String,
    result: Declaration,
    parameters: Vec<Declaration>,
}

impl Family {
    fn function(&'static self, element: &'static Type, takes_context: bool) -> Function {
        let (head, list) = self.prototype.trim_end_matches(')').split_once('(').expect("it has parameters");
        let (result, context) = (Declaration::parse(head), takes_context.then_some("shmem_ctx_t ctx"));
        let list = context.into_iter().chain(list.split(", ").filter(|&parameter| parameter != "void"));
        let name = result.name.replace("$N", element.name);
        let name = if takes_context { name.replacen("shmem_", "shmem_ctx_", 1) } else { name };
        Function {
            family: self,
            element,
            takes_context,
            name,
            result,
            parameters: list.map(Declaration::parse).collect(),
        }
    }

    fn functions(&'static self) -> impl Iterator<Item = Function> {
        let forms: &[bool] = if self.has_context_form { &[false, true] } else { &[false] };
        self.types
            .members()
            .flat_map(move |element| forms.iter().map(move |&form| self.function(element, form)))
    }
}

fn families() -> impl Iterator<Item = &'static Family> {
    calls::SECTIONS.iter().flat_map(|(_, families)| *families)
}
