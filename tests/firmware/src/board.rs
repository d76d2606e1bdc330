//! Starting, reporting and stopping on QEMU's `mps2-an386` machine, through semihosting.

use core::arch::asm;

const PAINT: u32 = 0xDEAD_BEEF;

unsafe extern "C" {
    static mut stack_bottom: u32;
    static mut stack_top: u32;
}

fn call_host(operation: u32, argument: usize) {
    // SAFETY: the emulator carries the call out, and reads only what the argument points to.
    unsafe { asm!("bkpt 0xAB", inout("r0") operation => _, in("r1") argument, options(nostack)) };
}

/// Prints a line with a number, and stops the machine.
fn finish(text: &core::ffi::CStr, mut number: u32, success: bool) -> ! {
    let mut digits = *b"     \n\0";
    for digit in digits[..5].iter_mut().rev() {
        if number != 0 {
            (*digit, number) = (b'0' + (number % 10) as u8, number / 10);
        }
    }
    call_host(0x04, text.as_ptr().expose_provenance());
    call_host(0x04, digits.as_ptr().expose_provenance());
    loop {
        call_host(0x18, if success { 0x20026 } else { 0x20023 });
    }
}

pub(crate) fn fail(line: u32) -> ! {
    finish(c"failed at line", line, false)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    fault()
}

#[unsafe(no_mangle)]
extern "C" fn fault() -> ! {
    finish(c"panic or fault", 0, false)
}

#[unsafe(no_mangle)]
extern "C" fn reset() -> ! {
    let (bottom, words) =
        (&raw mut stack_bottom, ((&raw const stack_top).addr() - (&raw const stack_bottom).addr()) / 4);
    // SAFETY: the register enables the floating-point unit. The painted words are stack that is not in use
    // yet.
    unsafe {
        (0xE000_ED88 as *mut u32).write_volatile(0xF << 20);
        (0..words - 64).for_each(|word| bottom.add(word).write_volatile(PAINT));
    }
    if let Err(error) = core::hint::black_box(crate::run as fn() -> _)() {
        finish(c"failed with error", error as u32, false);
    }
    // SAFETY: the words are those of the stack.
    let unused = (0..words).take_while(|&word| unsafe { bottom.add(word).read_volatile() } == PAINT).count();
    finish(c"every operation worked; bytes of stack used:", 4 * (words - unused) as u32, unused != 0)
}
