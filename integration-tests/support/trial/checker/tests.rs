use super::*;

/// Words stand for events of the rollout `app`, which may be under way on two clusters.
fn event(word: &str) -> Event {
    let rollout = "app".to_owned();
    let cluster = word.trim_start_matches(['+', '-'])[..1].to_owned();
    let name = if word.ends_with('\'') { "twin" } else { "work" }.to_owned();
    let version = word.chars().find_map(|character| character.to_digit(10)).unwrap_or_default();
    match word.as_bytes() {
        b"withdrawn" => Event::Withdrawn { rollout },
        [b'v', _] => Event::Wanted { rollout, version },
        [sign @ (b'+' | b'-'), _] => Event::Selection { cluster, selected: *sign == b'+' },
        _ if word.ends_with(":removed") => Event::WorkRemoved { cluster, name },
        _ if word.ends_with(":emptied") => Event::ObjectRemoved { cluster, rollout },
        _ => Event::Work { cluster, name, rollout, version, healthy: word.ends_with(":ok") },
    }
}

fn replay(history: &str) -> Result<Checker, String> {
    let mut checker = Checker::new(2);
    "+a +b +c v1".split(' ').chain(history.split(' ')).try_for_each(|word| checker.observe(event(word)))?;
    Ok(checker)
}

#[test]
fn each_broken_promise_is_caught() {
    for (history, complaint) in [
        ("a1 b1 c1", "under way on a, b, c"),
        ("a1 a1:ok b1 b1:ok c1 c1:ok v2 a2 b2 c2", "version 2 of app is under way on a, b, c"),
        ("a1 v2 a2 a1", "version 1 of app went over 2 on a"),
        ("a1 a1'", "a has two works"),
        ("a1 a:removed", "a is selected, and lost its work"),
        ("a1 -b a:removed", "a is selected, and lost its work"),
        ("a1 -a a:removed +a a1 a:removed", "a is selected, and lost its work"),
        ("a1 a1:ok a:emptied", "a is selected, and lost its object"),
    ] {
        let found = replay(history).err().unwrap_or_default();
        assert!(found.contains(complaint), "{history}: {found:?}");
    }
}

#[test]
fn what_races_allow_is_no_violation() {
    for history in [
        "a1 b1 a1:ok c1",
        "a1 b1 a1:ok a1 c1",
        "a1 b1 -a c1 a:removed a:emptied",
        "a1 b1 v2 c2 a2",
        "v2 a2 b2 c1",
        "a1 -a +a a:removed",
        "-a b1 c1 a1 a:removed",
        "a1 withdrawn b1 a:removed b:removed",
    ] {
        assert_eq!(replay(history).err(), None, "{history}");
    }
}

#[test]
fn a_history_ends_only_with_all_healthy_and_nothing_left_over() {
    let done = "a1 b1 a1:ok b1:ok c1 c1:ok";
    for (rest, expected) in [
        ("+a", Ok(())),
        ("v2 a2 a2:ok", Err("b and 1 more lack version 2 of app")),
        ("a1", Err("a and 0 more lack version 1 of app")),
        ("+d", Err("d and 0 more lack version 1 of app")),
        ("-c", Err("the work c/work is left over")),
        ("withdrawn a:removed c:removed", Err("the work b/work is left over")),
        ("withdrawn a:removed b:removed c:removed", Ok(())),
    ] {
        let checker = replay(&format!("{done} {rest}")).unwrap();
        assert_eq!(checker.converged(), expected.map_err(str::to_owned), "{rest}");
        assert_eq!(checker.peak_concurrency, 2);
    }
}
