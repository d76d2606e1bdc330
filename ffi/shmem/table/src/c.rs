//! The headers.

use std::path::Path;

use crate::calls::{CONSTANTS, Family, SECTIONS, VENDOR};
use crate::{Declaration, Function, families};

/// Writes every header that the standard names, and each again under `mpp/`.
///
/// # Errors
/// If a file cannot be written.
pub fn write_headers(folder: &Path) -> std::io::Result<()> {
    let profiling = include_str!("../pshmem.h.in").replace("@PROTOTYPES@", &prototypes("p"));
    let extensions = "/* Doorbell has no extensions to OpenSHMEM. */\n#include \"shmem.h\"\n".to_owned();
    std::fs::create_dir_all(folder.join("mpp"))?;
    for (name, text) in [("shmem.h", header()), ("pshmem.h", profiling), ("shmemx.h", extensions)] {
        std::fs::write(folder.join(name), text)?;
        std::fs::write(folder.join("mpp").join(name), format!("#include \"../{name}\"\n"))?;
    }
    Ok(())
}

fn header() -> String {
    let constants = CONSTANTS.iter().map(|&(name, value, has_old_name)| {
        let old = if has_old_name { format!("#define _SHMEM_{name} {value}\n") } else { String::new() };
        format!("#define SHMEM_{name} {value}\n{old}")
    });
    let generic = || families().filter_map(|family| Some((family, family.generic_name()?)));
    include_str!("../shmem.h.in")
        .replace("@VENDOR@", VENDOR)
        .replace("@CONSTANTS@", &constants.collect::<String>())
        .replace("@PROTOTYPES@", &prototypes(""))
        .replace("@OVERLOADS@", &generic().map(|(family, name)| family.overloads(&name)).collect::<String>())
        .replace("@SELECTIONS@", &generic().map(|(family, name)| family.selection(&name)).collect::<String>())
}

fn prototypes(prefix: &str) -> String {
    let section = |&(title, families): &(&str, &'static [Family])| {
        let functions = families.iter().flat_map(Family::functions);
        let lines =
            functions.map(|function| function.prototype(&format!("{prefix}{}", function.name)) + ";\n");
        format!("\n/* {title} */\n{}", lines.collect::<String>())
    };
    SECTIONS.iter().map(section).collect()
}

impl Function {
    fn declare(&self, Declaration { is_const, base, is_pointer, name }: Declaration) -> String {
        let (qualifier, star) = (if is_const { "const " } else { "" }, if is_pointer { "*" } else { "" });
        format!("{qualifier}{} {star}{name}", base.replace("$T", self.element.c)).trim_start().into()
    }

    fn prototype(&self, name: &str) -> String {
        let list: Vec<_> = self.parameters.iter().map(|&parameter| self.declare(parameter)).collect();
        let list = if list.is_empty() { "void".into() } else { list.join(", ") };
        format!("{}{name}({list})", self.declare(Declaration { name: "", ..self.result }))
    }
}

impl Family {
    fn generic_name(&self) -> Option<String> {
        let (before, after) = self.prototype.split_once("$N_").filter(|_| self.is_generic)?;
        before.ends_with("shmem_").then(|| format!("shmem_{}", after.split('(').next().unwrap_or(after)))
    }

    /// The generic name for C++.
    fn overloads(&'static self, name: &str) -> String {
        let is_distinct =
            |function: &Function| self.types.distinct().any(|element| element.name == function.element.name);
        // A deprecated function has that name and that type.
        let functions =
            self.functions().filter(is_distinct).filter(|function| function.name != "shmem_long_wait_until");
        let define = |function: Function| {
            let arguments: Vec<_> = function.parameters.iter().map(|parameter| parameter.name).collect();
            format!(
                "inline {} {{ return {}({}); }}\n",
                function.prototype(name),
                function.name,
                arguments.join(", ")
            )
        };
        functions.map(define).collect()
    }

    /// The generic name for C11. It selects by the first pointer, which a context or a team may precede.
    fn selection(&'static self, name: &str) -> String {
        let cases = |takes_context| {
            let case = |function: Function| {
                let (kind, target) = (function.element.c, &function.name);
                let pointer = |parameter: &&Declaration| parameter.base == "$T" && parameter.is_pointer;
                let qualifier = match function.parameters.iter().find(pointer) {
                    Some(first) if first.is_const => Some("const"),
                    // As before version 1.4.
                    Some(first) if first.name == "ivar" => Some("volatile"),
                    _ => None,
                };
                let qualified = qualifier.map(|qualifier| format!(" {qualifier} {kind} *: {target},"));
                format!("    {kind} *: {target},{} \\\n", qualified.unwrap_or_default())
            };
            let cases: String =
                self.types.distinct().map(|element| case(self.function(element, takes_context))).collect();
            format!("{cases}    default: shmem_takes_no_such_type_)")
        };
        let select =
            |argument, cases: String| format!("_Generic(SHMEM_{argument}_(__VA_ARGS__, 0), \\\n{cases}");
        let selection = if self.has_context_form {
            select(
                "FIRST",
                format!("    shmem_ctx_t: {}, \\\n{}", select("SECOND", cases(true)), cases(false)),
            )
        } else {
            select(if self.prototype.contains("(shmem_team_t") { "SECOND" } else { "FIRST" }, cases(false))
        };
        format!("#define {name}(...) {selection}(__VA_ARGS__)\n")
    }
}
