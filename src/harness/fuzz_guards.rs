//! The properties of rules, masks and previews. Each input is a line of config, and then the document that it is applied to.

use serde_json::{Value, json};

use crate::config::{Agent, Reader, Redact, Rule, Verdict};
use crate::json::Tape;
use crate::mcp::{Content, Output};
use crate::results::{LargeResult, Mask, Part, WholeResult};
use crate::rules::{self, Policy, Subject, ToolInputs, check_added_rules};

fn split(data: &[u8]) -> Option<(&str, &str)> {
    str::from_utf8(data).ok()?.split_once('\n')
}

/// A rule that is accepted reads back the same from its row. Whatever it matches as `allow`, it matches as `deny`.
pub fn rules(data: &[u8]) {
    let Some((Ok(rule), document)) =
        split(data).map(|(rule, document)| (serde_json::from_str::<Value>(rule), document))
    else {
        return;
    };
    let (Some(rule), _) = Reader::read::<Rule>(&rule, "") else {
        return;
    };
    assert_eq!(
        serde_json::from_str::<Rule>(&json!(rule).to_string()).unwrap(),
        rule
    );
    let mut scratch = Vec::new();
    let Ok(arguments) = Tape::parse(document.as_bytes(), &mut scratch) else {
        return;
    };
    let matches = |then| {
        let tools = vec!["t".to_owned().into()];
        let agent = Agent {
            rules: vec![Rule {
                then,
                tools,
                ..rule.clone()
            }],
            ..Agent::default()
        };
        let as_schema = ToolInputs {
            name: "t".into(),
            schema: document.to_owned().into(),
            presets: None,
        };
        check_added_rules("", &agent, None, &[as_schema]);
        let policy = Policy::of(
            &agent,
            &rules::Rule::compile_all(&agent),
            "t",
            || false,
            |_| false,
        )
        .unwrap();
        let subject = Subject {
            name: Some("u@a.example"),
            groups: None,
        };
        let arguments = rules::Arguments {
            root: arguments.root(),
            schema: document.as_bytes(),
        };
        let decision = policy.decide(arguments, subject);
        assert!(decision.charge.is_none_or(|charge| charge.amount.0 >= 0));
        !decision.decided_by.is_empty()
    };
    assert!(!matches(Verdict::Allow) || matches(Verdict::Deny));
}

/// Masked JSON is JSON. A preview and each part of a result fit the smallest limit.
pub fn results(data: &[u8]) {
    const LIMIT: usize = 1 << 10;
    let Some((path, document)) = split(data) else {
        return;
    };
    let is_json = |text: &str| Tape::parse_lossy(text.as_bytes(), &mut Vec::new()).is_ok();
    let config = json!({"fields": [path], "patterns": ["card", "email", "key"]});
    if let Some(mask) = Reader::read::<Redact>(&config, "")
        .0
        .as_ref()
        .and_then(Mask::new)
        && let Ok(masked) = mask.document(document)
    {
        let is_container = document.trim_ascii_start().starts_with(['{', '[']);
        assert!(!(is_container && is_json(document)) || is_json(&masked));
    }

    let large = format!(
        "[{}]",
        vec![document; 1 + LIMIT / document.len().max(1)].join(",")
    );
    let output = Output::from(Content::Text(large.into()));
    let preview = LargeResult::of(&output, LIMIT)
        .unwrap()
        .preview(Ok(uuid::Uuid::nil()), false);
    let preview: Value = serde_json::from_slice(&preview).unwrap();
    assert!(preview["content"][0]["text"].as_str().unwrap().len() <= LIMIT);
    for (path, search) in [(path, None), ("", None), ("", Some("a"))] {
        let part = Part {
            path,
            fields: &[],
            search,
            offset: 0,
            limit: None,
            room: LIMIT / 4 * 3,
        };
        if let Ok(part) = part.of(&WholeResult::Text(document.into())) {
            assert!(part.to_string().len() <= LIMIT, "{part}");
        }
    }
}
