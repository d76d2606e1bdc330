//! Misuse of buffers that the safe API must turn into a compile error.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("compile_fail/cases/*.rs");
}
