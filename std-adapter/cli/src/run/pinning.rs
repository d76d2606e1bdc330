//! Which CPUs each PE gets.

/// An equal share of the allowed CPUs for each PE, or none if there are too few.
pub(super) fn shares(pes: usize) -> Vec<Vec<usize>> {
    let first_number = |cpu, file| {
        let text =
            std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}")).ok()?;
        text.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
    };
    let core_of = |cpu| {
        (
            first_number(cpu, "physical_package_id").unwrap_or(0),
            first_number(cpu, "thread_siblings_list").unwrap_or(cpu),
        )
    };
    divide(
        doorbell_sys::process::allowed_cpus()
            .unwrap_or_default()
            .into_iter()
            .map(|cpu| (core_of(cpu), cpu))
            .collect(),
        pes,
    )
}

/// Each CPU comes with its package and core. Neighbouring PEs get neighbouring cores, and whole ones if possible.
fn divide(mut cpus: Vec<((usize, usize), usize)>, pes: usize) -> Vec<Vec<usize>> {
    cpus.sort_unstable();
    let cores: Vec<_> = cpus.chunk_by(|a, b| a.0 == b.0).collect();
    let units = if cores.len() >= pes { cores } else { cpus.chunks(1).collect() };
    let share = |pe: usize| units[pe * units.len() / pes..(pe + 1) * units.len() / pes].concat();
    (0..if units.len() >= pes { pes } else { 0 })
        .map(|pe| share(pe).iter().map(|&(_, cpu)| cpu).collect())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_keep_to_packages_and_cores() {
        // Two packages of two cores, numbered in turn. CPUs 4 to 7 are the second threads.
        let machine = || (0..8).map(|cpu| ((cpu % 2, cpu % 4), cpu)).collect();
        assert_eq!(divide(machine(), 2), [[0, 4, 2, 6], [1, 5, 3, 7]]);
        assert_eq!(divide(machine(), 3), [&[0, 4][..], &[2, 6], &[1, 5, 3, 7]]);
        assert_eq!(divide(machine(), 8).concat(), [0, 4, 2, 6, 1, 5, 3, 7]);
        assert!(divide(machine(), 9).is_empty());
    }
}
