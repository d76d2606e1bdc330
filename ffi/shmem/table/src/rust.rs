//! The entry points. Each is defined under its profiling name, and its usual name is a weak alias.

use crate::calls::{CONSTANTS, Family, IN_C, VENDOR};
use crate::{Declaration, Function, families};

/// The constants, each without its `SHMEM_`.
pub fn constants() -> String {
    let numbers =
        CONSTANTS.iter().map(|(name, value, _)| format!("pub(crate) const {name}: i32 = {value};\n"));
    numbers.chain([format!("pub(crate) const VENDOR_STRING: &std::ffi::CStr = c{VENDOR:?};\n")]).collect()
}

/// Every function.
pub fn entries() -> String {
    families()
        .filter(|family| family.body != IN_C)
        .flat_map(Family::functions)
        .map(|function| function.define())
        .collect()
}

impl Function {
    fn rust_type(&self, Declaration { is_const, base, is_pointer, .. }: Declaration) -> String {
        let base = match base {
            "$T" => self.element.rust,
            "void" if is_pointer => "u8",
            "void" => "()",
            "SHMEM_NORETURN_" => "!",
            "char" => "c_char",
            "int" => "i32",
            "long" => "i64",
            "uint64_t" => "u64",
            "size_t" => "usize",
            "ptrdiff_t" => "isize",
            "shmem_ctx_t" => "Ctx",
            "shmem_team_t" => "TeamHandle",
            "shmem_team_config_t" => "TeamConfig",
            other => unreachable!("no call has a {other}"),
        };
        if is_pointer { format!("*{} {base}", if is_const { "const" } else { "mut" }) } else { base.into() }
    }

    /// Rust cannot pass a `long double`. For such a call, `glue.c` has the names and passes the bits.
    fn needs_glue(&self) -> bool {
        self.parameters.iter().chain([&self.result]).any(|&value| self.rust_type(value) == "LongDouble")
    }

    fn define(&self) -> String {
        let declare =
            |&parameter: &Declaration| format!("{}: {}, ", parameter.name, self.rust_type(parameter));
        let list: String = self.parameters.iter().map(declare).collect();
        let (name, result, body) = (&self.name, self.rust_type(self.result), self.family.body);
        let context =
            if self.family.has_context_form && !self.takes_context { "let ctx = Ctx::DEFAULT;" } else { "" };
        let (symbol, alias) = match self.needs_glue() {
            true => (format!("doorbell_{name}"), String::new()),
            false => (
                format!("p{name}"),
                format!("global_asm!(\".weak {name}\\n.set {name}, {{}}\", sym p{name});"),
            ),
        };
        format!(
            "#[unsafe(no_mangle)]\nunsafe extern \"C\" fn {symbol}({list}) -> {result} {{\n    \
             let call = Call::new(&{name:?}); {context}\n    unsafe {{ {body} }}\n}}\n{alias}\n"
        )
    }
}
