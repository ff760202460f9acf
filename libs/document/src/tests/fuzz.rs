//! Damages files at random, the same way on every run. `WINDROSE_SEEDS=N` makes it N times as long.

use super::*;

const FILES_PER_SEED: usize = 20_000;
const SYNTAX: [&str; 24] = [
    "\n", "\r\n", "\n  ", "\n- ", "\n---\n", "\n...\n", ": ", "? ", "&a ", "*a", "<<: ", "|-\n ", ">+2\n",
    "!!", "{", "}", "[", "]", "\"", "'", "\\u", "\t", "\u{feff}", "\u{2028}",
];

#[test]
fn a_damaged_file_is_refused_at_one_of_its_lines_or_can_be_written_again() {
    let scalars: String = values().map(|(yaml, _)| format!("- {yaml}\n")).collect();
    let originals = [
        format!("{HEAD}a: &a {{b: [1, \"c\"]}}\nd: |\n  e\n<<: *a\nf:\n- *a\n- g: 'h'\n---\n"),
        config_map_yaml("a"),
        format!("{:#}", config_map("a")),
        format!("{:#}", json!({"apiVersion": "v1", "kind": "List", "items": [config_map("a")]})),
    ];
    for seed in 0..std::env::var("WINDROSE_SEEDS").map_or(1, |seeds| seeds.parse().unwrap()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let files = originals.iter().cycle().take(FILES_PER_SEED);
        let usable = files.filter(|original| check(&damage(original, &scalars, &mut random))).count();
        assert!(usable > 500, "only {usable} were readable");
    }
}

fn damage(original: &str, scalars: &str, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = original.as_bytes().to_vec();
    for _ in 0..random.usize(1..4) {
        let insert: Vec<_> = match random.u8(..7) {
            0 => vec![random.u8(..)],
            1 | 2 => random.choice(SYNTAX).unwrap().into(),
            3 => bytes.iter().copied().skip(random.usize(..bytes.len())).take(random.usize(..40)).collect(),
            _ => scalars.bytes().skip(random.usize(..scalars.len())).take(random.usize(..12)).collect(),
        };
        let at = random.usize(..bytes.len());
        bytes.splice(at..bytes.len().min(at + random.usize(..4)), insert);
    }
    if random.u8(..10) > 0 {
        return bytes;
    }
    let wide = String::from_utf8_lossy(&bytes).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    wide[..wide.len() - random.usize(..2)].to_vec()
}

/// Returns whether the file holds a resource.
fn check(bytes: &[u8]) -> bool {
    let Ok(text) = decode(bytes) else { return false };
    let lines = 1..=text.matches(['\n', '\r']).count() + 2;
    let documents = parse(&text).unwrap_or_else(|error| {
        assert!(error.line.is_none_or(|line| lines.contains(&line)), "{error} in {text:?}");
        Vec::new()
    });
    for (index, document) in documents.iter().enumerate() {
        assert!(lines.contains(&locate(&text, index, "metadata.name").unwrap()), "{text:?}");
        let again = parse(&to_yaml(&document.value).unwrap()).map(|mut documents| documents.remove(0).value);
        assert_eq!(again.as_ref(), Ok(&document.value), "{text:?}");
    }
    !documents.is_empty()
}
