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
        ("verbs_pkey", Key::VerbsPkey, 0x8001, &["0x8001", "0X8001", " 32769 "]),
        ("verbs_pkey", Key::VerbsPkey, 0xFFFF, &["0xffff", "0xFFFF"]),
        ("verbs_gid", Key::VerbsGid, AUTO, &["auto", "AUTO", " Auto\n"]),
        ("verbs_device", Key::VerbsDevice, AUTO, &["auto", "Auto "]),
        ("verbs_connect", Key::VerbsConnect, 2, &["rdmacm", "RDMAcm"]),
        ("verbs_mtu", Key::VerbsMtu, 3, &["1024", " 1024"]),
    ] {
        for text in spellings {
            assert_eq!(Settings::default().set(name, text).unwrap().get(key), expected, "{text:?}");
        }
    }
}

#[test]
fn network_settings_take_their_limits_and_nothing_beyond() {
    for (name, accepted, refused) in [
        ("peer_timeout", ["3s", "12h"], ["2999ms", "12h 1s"]),
        ("connect_retry", ["100us", "1m"], ["99us", "61s"]),
        ("connect_retry_max", ["100us", "10m"], ["99us", "601s"]),
        ("tcp_interface", ["lo", &"a,".repeat(64)], [",", &"a,".repeat(65)]),
        ("tcp_port", ["1", "65535"], ["0", "65536"]),
        ("verbs_device", ["a", &"a,".repeat(64)], [" ", &"a,".repeat(65)]),
        ("verbs_port", ["1", "255"], ["0", "256"]),
        ("verbs_paths", ["1", "2"], ["0", "3"]),
        ("verbs_stripe_from", ["32", "1g"], ["31", "1025m"]),
        ("verbs_connect", ["socket", "datagram"], ["0", "socket,datagram"]),
        ("verbs_connect_timeout", ["10ms", "10m"], ["9ms", "601s"]),
        ("verbs_gid", ["0", "255"], ["-1", "256"]),
        ("verbs_mtu", ["256", "4096"], ["1500", "8192"]),
        ("verbs_pkey", ["1", "0xffff"], ["0", "0x10000"]),
        ("verbs_service_level", ["0", "15"], ["auto", "16"]),
        ("verbs_traffic_class", ["0", "255"], ["-1", "256"]),
        ("verbs_ack_timer", ["1", "31"], ["0", "32"]),
        ("verbs_ack_retries", ["0", "7"], ["-1", "8"]),
        ("verbs_rnr_timer", ["0", "31"], ["1ms", "32"]),
        ("verbs_rnr_retries", ["0", "7"], ["-1", "8"]),
        ("verbs_inline", ["0", "1k"], ["-1", "1025"]),
        ("verbs_receives", ["64", "16384"], ["63", "16385"]),
        ("verbs_direct_from", ["32", "1t"], ["31", "1025g"]),
        ("verbs_register_from", ["32", "1t"], ["31", "1025g"]),
    ] {
        let (setting, mut settings) = (&TABLE[find(name).unwrap()], Settings::default());
        for text in accepted {
            assert!(settings.set(name, text).is_ok(), "{name}={text}");
        }
        let before = settings.clone();
        for text in refused {
            let expected = format!("{} is {text:?}, but must be {}", setting.variable(), setting.accepts);
            assert_eq!(settings.set(name, text).unwrap_err().to_string(), expected);
        }
        assert_eq!(settings, before);
    }
}

#[test]
fn names_keep_their_letter_case_and_order_until_they_are_replaced() {
    let (mut settings, _) = read(&[("DOORBELL_VERBS_DEVICE", " Mlx5_1:2, mlx5_0 007,")]).unwrap();
    assert_eq!(settings.names(Key::VerbsDevice), ["Mlx5_1:2", "mlx5_0", "007"]);
    assert_eq!(settings.show(&TABLE[Key::VerbsDevice as usize]), "Mlx5_1:2,mlx5_0,007");
    assert_eq!(settings.set("tcp_interface", "enP1s0").unwrap().names(Key::TcpInterface), ["enP1s0"]);
    settings.set("verbs_device", "auto").unwrap().set("tcp_interface", "AUTO").unwrap();
    assert_eq!(settings, Settings::default());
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

#[test]
fn a_synonym_yields_to_the_setting_and_to_its_successor_and_is_named_in_errors() {
    let translate = |text: &str| text.strip_suffix('!').map(Into::into).ok_or("emphatic");
    let new = Synonym { variable: "NEW", key: Key::AbortDelay, successor: None, translate };
    let synonyms = [new, Synonym { variable: "OLD", successor: Some("NEW"), ..new }];
    let delay = |variables: &[(&str, &str)]| {
        let (mut settings, _) = read(variables).unwrap();
        let find =
            |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, text)| text.into());
        let notices = settings.take_synonyms(&synonyms, find).map_err(|error| error.to_string())?;
        Ok::<_, String>((settings.get(Key::AbortDelay), notices.concat()))
    };
    let notice = || "OLD is deprecated: use NEW".to_owned();
    assert_eq!(delay(&[("OLD", " -1! "), ("NEW", "")]), Ok((u64::MAX, notice())));
    assert_eq!(delay(&[("OLD", "junk"), ("NEW", "2!")]), Ok((2, notice())));
    assert_eq!(delay(&[("NEW", "2!"), ("DOORBELL_ABORT_DELAY", "3")]), Ok((3, String::new())));
    assert_eq!(delay(&[("NEW", "2")]).unwrap_err(), r#"NEW is "2", but must be emphatic"#);
    assert_eq!(
        delay(&[("NEW", "x!")]).unwrap_err(),
        r#"NEW is "x!", but must be whole seconds, or -1 for ever"#
    );
}
