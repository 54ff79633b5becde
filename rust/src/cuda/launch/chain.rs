//! Several rows of the elementwise table, as one formula.

use std::fmt::Write;

use super::map::{Formula, MapInput, apply};
use crate::backend::{Chain, Link, Term, View, ViewMut};
use crate::base::Result;
use crate::cuda::gpu::Gpu;

const SOURCES: [&str; Chain::MOST_GPU_SOURCES] = ["s0", "s1", "s2", "s3", "s4", "s5", "s6", "s7"];

impl Gpu {
    /// The inputs have the output's shape and dtype, to which each link rounds its result. Numbers
    /// are arguments, so that a new value needs no new kernel.
    pub fn chain(&self, chain: &Chain, inputs: &[View], output: ViewMut) -> Result<()> {
        let mut sources: Vec<_> = inputs.iter().map(|&view| MapInput::Array(view.into())).collect();
        let mut text = String::from("[&] { ");
        for (index, Link { op, terms }) in chain.links.iter().enumerate() {
            let mut name = |term: &Term| match *term {
                Term::Input(input) => SOURCES[input].to_owned(),
                Term::Link(link) => format!("v{link}"),
                Term::Number(number) => {
                    sources.push(MapInput::Scalar(number.0.into()));
                    SOURCES[sources.len() - 1].to_owned()
                }
            };
            let terms = terms.iter().map(&mut name).collect::<Vec<_>>().join(", ");
            let (parameters, formula) = (op.inputs().join(", T "), op.formula());
            let row = format_args!("[](T {parameters}) -> T {{ return {formula}; }}");
            _ = write!(text, "const T v{index} = OUT({row}({terms})); ");
        }
        _ = write!(text, "return v{}; }}()", chain.links.len() - 1);
        let mut sources = sources.into_iter();
        let sources = std::array::from_fn(|_| sources.next().unwrap_or(MapInput::Scalar(0.into())));
        let (formula, dtype) = (Formula { inputs: &SOURCES, text: &text }, output.dtype());
        apply::<8, 9>(self, formula, dtype, sources, &output.into())
    }
}
