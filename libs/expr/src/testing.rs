//! What the three languages' tests share.

use serde_json::Value;

/// The object that the tables in `testdata` are about.
pub(crate) fn object() -> Value {
    serde_json::from_str(include_str!("../testdata/object.json")).unwrap()
}

/// A table's expressions, each with what follows its `=>`.
pub(crate) fn cases(table: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.rsplit_once(" => ").unwrap_or((line, "")))
}

/// Checks the whole table before failing, so that one run shows every case that is off.
pub(crate) fn check_table(table: &str, outcome: impl Fn(&str) -> String) {
    let wrong: Vec<_> = cases(table)
        .map(|(source, expected)| (source, expected, outcome(source)))
        .filter(|(_, expected, actual)| expected != actual)
        .collect();
    assert!(wrong.is_empty(), "source, expected, actual: {wrong:#?}");
}

/// Runs `test` with half the stack of a tokio worker. An overflow aborts the test binary.
pub(crate) fn on_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(1 << 20).spawn(test).unwrap().join().unwrap();
}

/// A table's expressions, damaged at random but the same way on every run. `WINDROSE_SEEDS=N` makes N
/// times as many.
pub(crate) fn mutations(table: &str, count: usize) -> impl Iterator<Item = String> {
    let sources: Vec<Vec<char>> = cases(table).map(|(source, _)| source.chars().collect()).collect();
    let mut random = fastrand::Rng::with_seed(7);
    let seeds = std::env::var("WINDROSE_SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    (0..count * seeds).map(move |_| {
        let mut text = random.choice(&sources).unwrap().clone();
        for _ in 0..random.usize(1..3) {
            let start = random.usize(..=text.len());
            let end = text.len().min(start + random.usize(..4));
            let donor = random.choice(&sources).unwrap().iter().copied();
            let insert: Vec<char> = match random.u8(..3) {
                0 => random
                    .choice(["", "é", "\\", "-", "0", "\n", "9223372036854775807", "1e308"])
                    .unwrap()
                    .chars()
                    .collect(),
                _ => donor.clone().skip(random.usize(..donor.len())).take(random.usize(..8)).collect(),
            };
            text.splice(start..end, insert);
        }
        text.into_iter().collect()
    })
}
