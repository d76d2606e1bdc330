use super::*;

fn read(variables: &[(&str, &str)]) -> Result<(Settings, Vec<Error>), Error> {
    Settings::from_variables(variables.iter().map(|&(name, value)| (name.into(), value.into())))
}

#[test]
fn every_default_is_in_range_and_reads_back() {
    for setting in TABLE {
        let shown = setting.accepts.show(setting.default);
        assert_eq!(setting.accepts.parse(&shown), Some(setting.default), "{}", setting.name);
    }
}

#[test]
fn values_read_as_people_type_them() {
    for (name, key, expected, spellings) in [
        (
            "eager_limit",
            Key::EagerLimit,
            1536 * KIB,
            &["1572864", "1536k", "1536KB", " 1.5 MiB\r", "1.5m"][..],
        ),
        (
            "spin_time",
            Key::SpinTime,
            1500 * MICROSECOND,
            &["1500us", "1500 US", "1.5ms", "1ms 500us", "1500µs"],
        ),
        ("spin_time", Key::SpinTime, 0, &["0", "0s"]),
        ("shm_membarrier", Key::ShmMembarrier, 0, &["0", "Off", "no", "FALSE"]),
        ("DOORBELL_TRANSPORTS", Key::Transports, 0b101, &["shm,tcp", "TCP, shm,", "shm tcp"]),
    ] {
        for text in spellings {
            assert_eq!(Settings::default().set(name, text).unwrap().get(key), expected, "{text:?}");
        }
    }
}

#[test]
fn a_bad_value_is_told_what_is_accepted() {
    for text in ["17M", "-1", "lots", "1,5k", "99999999999999999999999"] {
        let error = read(&[("DOORBELL_EAGER_LIMIT", text)]).unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("DOORBELL_EAGER_LIMIT is {text:?}, but must be a size from 0 to 16MiB")
        );
    }
    for (name, text) in
        [("spin_time", "20"), ("transports", "shm,sm"), ("transports", ","), ("max_peers", "0")]
    {
        assert_eq!(Settings::default().set(name, text).unwrap_err().kind(), ErrorKind::InvalidSetting);
    }
}

#[test]
fn a_misspelt_name_draws_the_nearest_and_cannot_forge_a_line() {
    let variables = [("DOORBELL_EAGRE_LIMIT\n", "1"), ("DOORBELL_MAX_PEERS", ""), ("HOME", "/")];
    let (settings, unknown) = read(&variables).unwrap();
    assert_eq!(settings, Settings::default());
    let notices: Vec<_> = unknown.iter().map(Error::to_string).collect();
    assert_eq!(notices, [r"DOORBELL_EAGRE_LIMIT\n is not a setting; the nearest is DOORBELL_EAGER_LIMIT"]);
}

#[test]
fn the_default_cap_leaves_room_for_a_quarter_of_a_million_announcements() {
    let capacity = Settings::default().capacity();
    assert!(capacity.unexpected_messages - 2 * capacity.peers >= 262_144);
}
