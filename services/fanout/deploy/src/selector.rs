//! Reads label selectors as `kubectl --selector` does.

use windrose_api::selector::{LabelSelector, Requirement};

/// Like `env=prod,tier in (web, db),!spot`. Nothing at all selects everything.
pub(crate) fn parse(text: &str) -> Result<LabelSelector, String> {
    if text.is_empty() {
        return Ok(LabelSelector::default());
    }
    let mut is_in_list = false;
    let terms = text.split(|character| {
        is_in_list = (is_in_list || character == '(') && character != ')';
        character == ',' && !is_in_list
    });
    let match_expressions = terms.map(|term| requirement(term.trim())).collect::<Result<_, _>>()?;
    let selector = LabelSelector { match_expressions, ..LabelSelector::default() };
    selector.compile().map(|_| selector)
}

fn requirement(term: &str) -> Result<Requirement, String> {
    let malformed = || format!("{term:?} is not like env=prod, env!=dev, env in (a,b), gpu or !gpu");
    let (key, operator, values) = if let Some((head, list)) = term.split_once('(') {
        let list = list.strip_suffix(')').filter(|list| !list.trim().is_empty()).ok_or_else(malformed)?;
        match head.split_whitespace().collect::<Vec<_>>()[..] {
            [key, "in"] => (key, "In", list.split(',').collect()),
            [key, "notin"] => (key, "NotIn", list.split(',').collect()),
            _ => return Err(malformed()),
        }
    } else if let Some((key, value)) = term.split_once("!=") {
        (key, "NotIn", vec![value])
    } else if let Some((key, value)) = term.split_once("==").or_else(|| term.split_once('=')) {
        (key, "In", vec![value])
    } else if let Some(key) = term.strip_prefix('!') {
        (key, "DoesNotExist", Vec::new())
    } else {
        (term, "Exists", Vec::new())
    };
    let values = values.into_iter().map(|value| value.trim().to_owned()).collect();
    Ok(Requirement { key: key.trim().to_owned(), operator: operator.to_owned(), values })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spelt(text: &str) -> Result<String, String> {
        let terms = parse(text)?.match_expressions.into_iter();
        Ok(terms.map(|term| format!("{} {} {:?};", term.key, term.operator, term.values)).collect())
    }

    #[test]
    fn each_form_of_kubectl_is_read() {
        assert_eq!(spelt(""), Ok(String::new()));
        assert_eq!(
            spelt("a=1, b==2,c != 3,x.io/d in (4, 5),e notin(6),f,!g,h=").unwrap(),
            r#"a In ["1"];b In ["2"];c NotIn ["3"];x.io/d In ["4", "5"];e NotIn ["6"];f Exists [];"#
                .to_owned()
                + r#"g DoesNotExist [];h In [""];"#
        );
    }

    #[test]
    fn a_typo_is_refused_and_never_selects_everything() {
        for text in [" ", ",", "a=1,", "=1", "!", "a:1", "a=1 b=2", "a in ()", "a in (1", "a is (1)", "a>1"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_random_text_selects_everything() {
        let pieces = ["a", "é", "=", "!", "(", ")", ",", " ", " in ", " notin ", "/", "."];
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let text: String = (0..random.u8(1..8)).filter_map(|_| random.choice(pieces)).collect();
            assert!(parse(&text).map_or(true, |selector| !selector.match_expressions.is_empty()), "{text}");
        }
    }
}
