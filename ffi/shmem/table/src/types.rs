//! The one table of types, and the sets of them that the standard's families take.

/// A set of types.
#[derive(Clone, Copy)]
pub(crate) struct Set(u32);

impl Set {
    pub(crate) const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) fn members(self) -> impl Iterator<Item = &'static Type> {
        TYPES.iter().filter(move |element| element.sets.iter().any(|set| set.0 & self.0 != 0))
    }

    /// The members that a compiler can tell apart.
    pub(crate) fn distinct(self) -> impl Iterator<Item = &'static Type> {
        let first_of = move |basic| self.members().find(|element| element.basic == basic);
        self.members()
            .filter(move |element| first_of(element.basic).is_some_and(|first| first.name == element.name))
    }
}

/// For a family of one function.
pub(crate) const UNTYPED: Set = Set(1);
pub(crate) const RMA: Set = Set(1 << 1);
pub(crate) const AMO: Set = Set(1 << 2);
pub(crate) const BITWISE_AMO: Set = Set(1 << 3);
pub(crate) const BITWISE_REDUCE: Set = Set(1 << 4);
/// The integers of the deprecated reductions.
pub(crate) const OLD_INTEGER: Set = Set(1 << 5);
pub(crate) const SHORT: Set = Set(1 << 6);
pub(crate) const FLOAT: Set = Set(1 << 7);
pub(crate) const LONG_DOUBLE: Set = Set(1 << 8);
pub(crate) const COMPLEX: Set = Set(1 << 9);
pub(crate) const SIZED: Set = Set(1 << 10);
pub(crate) const OLD_SIZED: Set = Set(1 << 11);
pub(crate) const MEMORY: Set = Set(1 << 12);

pub(crate) struct Type {
    /// Its part of a function's name.
    pub(crate) name: &'static str,
    pub(crate) c: &'static str,
    /// The name of the type that it stands for on 64-bit Linux.
    basic: &'static str,
    pub(crate) rust: &'static str,
    sets: &'static [Set],
}

const fn row(
    name: &'static str,
    c: &'static str,
    basic: &'static str,
    rust: &'static str,
    sets: &'static [Set],
) -> Type {
    Type { name, c, basic, rust, sets }
}

#[rustfmt::skip]
const TYPES: &[Type] = &[
    row("float",      "float",              "float",      "f32",          &[RMA, FLOAT]),
    row("double",     "double",             "double",     "f64",          &[RMA, FLOAT]),
    row("longdouble", "long double",        "longdouble", "LongDouble",   &[RMA, LONG_DOUBLE]),
    row("char",       "char",               "char",       "c_char",       &[RMA]),
    row("schar",      "signed char",        "schar",      "i8",           &[RMA]),
    row("short",      "short",              "short",      "i16",          &[RMA, OLD_INTEGER, SHORT]),
    row("int",        "int",                "int",        "i32",          &[RMA, AMO, OLD_INTEGER]),
    row("long",       "long",               "long",       "i64",          &[RMA, AMO, OLD_INTEGER]),
    row("longlong",   "long long",          "longlong",   "i64",          &[RMA, AMO, OLD_INTEGER]),
    row("uchar",      "unsigned char",      "uchar",      "u8",           &[RMA, BITWISE_REDUCE, OLD_INTEGER]),
    row("ushort",     "unsigned short",     "ushort",     "u16",          &[RMA, BITWISE_REDUCE, SHORT, OLD_INTEGER]),
    row("uint",       "unsigned int",       "uint",       "u32",          &[RMA, BITWISE_REDUCE, AMO, BITWISE_AMO, OLD_INTEGER]),
    row("ulong",      "unsigned long",      "ulong",      "u64",          &[RMA, BITWISE_REDUCE, AMO, BITWISE_AMO, OLD_INTEGER]),
    row("ulonglong",  "unsigned long long", "ulonglong",  "u64",          &[RMA, BITWISE_REDUCE, AMO, BITWISE_AMO, OLD_INTEGER]),
    row("int8",       "int8_t",             "schar",      "i8",           &[RMA, BITWISE_REDUCE]),
    row("int16",      "int16_t",            "short",      "i16",          &[RMA, BITWISE_REDUCE]),
    row("int32",      "int32_t",            "int",        "i32",          &[RMA, BITWISE_REDUCE, AMO, BITWISE_AMO]),
    row("int64",      "int64_t",            "long",       "i64",          &[RMA, BITWISE_REDUCE, AMO, BITWISE_AMO]),
    row("uint8",      "uint8_t",            "uchar",      "u8",           &[RMA, BITWISE_REDUCE]),
    row("uint16",     "uint16_t",           "ushort",     "u16",          &[RMA, BITWISE_REDUCE]),
    row("uint32",     "uint32_t",           "uint",       "u32",          &[RMA, BITWISE_REDUCE, AMO, BITWISE_AMO]),
    row("uint64",     "uint64_t",           "ulong",      "u64",          &[RMA, BITWISE_REDUCE, AMO, BITWISE_AMO]),
    row("size",       "size_t",             "ulong",      "u64",          &[RMA, BITWISE_REDUCE, AMO]),
    row("ptrdiff",    "ptrdiff_t",          "long",       "i64",          &[RMA, AMO]),
    row("complexf",   "shmem_complexf_",    "complexf",   "Complex<f32>", &[COMPLEX]),
    row("complexd",   "shmem_complexd_",    "complexd",   "Complex<f64>", &[COMPLEX]),
    row("8",          "void",               "",           "[u8; 1]",      &[SIZED]),
    row("16",         "void",               "",           "[u8; 2]",      &[SIZED]),
    row("32",         "void",               "",           "[u8; 4]",      &[SIZED, OLD_SIZED]),
    row("64",         "void",               "",           "[u8; 8]",      &[SIZED, OLD_SIZED]),
    row("128",        "void",               "",           "[u8; 16]",     &[SIZED]),
    row("mem",        "void",               "",           "u8",           &[MEMORY]),
    row("",           "void",               "",           "u8",           &[UNTYPED]),
];
