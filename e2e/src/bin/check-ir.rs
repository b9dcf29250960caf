//! Finds the calls that LLVM 21 and 22 miscompile, in the IR that they print before the pass IPSCCP.
//! scripts/check-ir.sh runs this, and docs/building.md describes the fault.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// Parts of the symbols that have the shape and do no harm. docs/building.md says why, for each.
const HARMLESS: [&str; 2] = ["4core5slice4sort6shared5pivot11median3_rec", "UintRef$GT$11cmp_vartime"];

#[derive(Parser)]
#[command(about = "Fails if a function passes one of its parameters to itself in an earlier position")]
struct Arguments {
    /// Has one folder of IR files for each crate.
    folder: PathBuf,
}

#[derive(Default)]
struct Scan {
    functions: usize,
    self_calls: usize,
    shifting: BTreeSet<String>,
}

/// The function whose body is being read.
struct Function {
    /// As a call spells it: `@symbol(`.
    callee: String,
    parameters: Vec<String>,
}

fn main() -> Result<()> {
    let mut scan = Scan::default();
    let crates = entries(&Arguments::parse().folder)?;
    for folder in &crates {
        for file in entries(folder)? {
            scan.read(BufReader::new(File::open(&file)?)).with_context(|| file.display().to_string())?;
        }
    }
    println!(
        "{} crates, {} functions, {} calls to themselves",
        crates.len(),
        scan.functions,
        scan.self_calls
    );
    ensure!(scan.functions > 0, "the compiler has printed no IR, so nothing was checked");
    let (harmless, faulty): (Vec<_>, Vec<_>) =
        scan.shifting.into_iter().partition(|symbol| HARMLESS.iter().any(|known| symbol.contains(known)));
    println!("{} with the shape that are known to be harmless", harmless.len());
    ensure!(
        faulty.is_empty(),
        "the optimiser may get these functions wrong. Give each a loop, or keep each parameter in its place:\n  {}",
        faulty.join("\n  ")
    );
    Ok(())
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    entries.map(|entry| Ok(entry?.path())).collect()
}

impl Scan {
    fn read(&mut self, ir: impl BufRead) -> Result<()> {
        let mut current = None;
        for line in ir.lines() {
            let line = line?;
            if line.starts_with("define ") {
                self.functions += 1;
                current = Some(Function::defined_in(&line).context("a definition has no parameter list")?);
            } else if line == "}" {
                current = None;
            } else if let Some(function) = &current
                && let Some((_, arguments)) = line.split_once(function.callee.as_str())
            {
                self.self_calls += 1;
                if function.is_shifted_by(&values(arguments)) {
                    self.shifting.insert(function.callee.trim_matches(['@', '"', '(']).to_owned());
                }
            }
        }
        Ok(())
    }
}

impl Function {
    fn defined_in(line: &str) -> Option<Self> {
        let named = &line[line.find('@')?..];
        let quoted = named.strip_prefix("@\"").and_then(|rest| rest.find('"')).map_or(0, |end| end + 2);
        let (callee, parameters) = named.split_at(quoted + named[quoted..].find('(')? + 1);
        Some(Self { callee: callee.into(), parameters: values(parameters) })
    }

    fn is_shifted_by(&self, arguments: &[String]) -> bool {
        let mut arguments = arguments.iter().enumerate();
        arguments
            .any(|(place, argument)| self.parameters.iter().skip(place + 1).any(|later| later == argument))
    }
}

/// The last word of each item of a list, up to the bracket that closes it. Types and attributes have commas too.
fn values(list: &str) -> Vec<String> {
    let (mut values, mut word) = (Vec::new(), String::new());
    let (mut depth, mut is_quoted) = (0, false);
    for character in list.chars() {
        match character {
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => word.push(character),
            ')' if depth == 0 => break,
            '(' | '[' | '{' | '<' => depth += 1,
            ')' | ']' | '}' | '>' => depth -= 1,
            ',' if depth == 0 => values.push(std::mem::take(&mut word)),
            ' ' => word.clear(),
            _ => word.push(character),
        }
    }
    values.push(word);
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_found(symbol: &str, call: &str) -> bool {
        let ir = format!(
            "define internal range(i8 0, 2) i8 {symbol}(ptr sret({{ i8, i8 }}) %out, i64 range(i64 0, 9) %a, \
             ptr %\"b c\") #1 {{\n  {call}\n}}\n"
        );
        let mut scan = Scan::default();
        scan.read(ir.as_bytes()).unwrap();
        assert_eq!(scan.functions, 1);
        !scan.shifting.is_empty()
    }

    #[test]
    fn only_a_later_parameter_in_an_earlier_position_of_a_call_to_itself_is_found() {
        for symbol in ["@f", "@\"f(<a>)\""] {
            for (arguments, expected) in [
                ("ptr sret({ i8, i8 }) %out, i64 %a, ptr %\"b c\"", false),
                ("ptr %x, i64 9, ptr %out", false),
                ("ptr %out, i64 %ab, ptr null", false),
                ("ptr %\"b c\", i64 %a, ptr %x", true),
                ("ptr sret({ i8, i8 }) %a, i64 range(i64 0, 9) 1, ptr %x", true),
            ] {
                for call in ["%r = call i8", "invoke i8"] {
                    assert_eq!(
                        is_found(symbol, &format!("{call} {symbol}({arguments})")),
                        expected,
                        "{arguments}"
                    );
                    assert!(!is_found(symbol, &format!("{call} @other({arguments})")));
                }
            }
        }
    }
}
