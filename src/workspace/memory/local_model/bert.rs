//! The forward pass of a BERT encoder with the shape of all-MiniLM-L6-v2. A matrix of states has a row for each token.

use ndarray::{Array1, Array2, Axis, s};
use safetensors::SafeTensors;

pub const DIMENSIONS: usize = 384;
const LAYERS: usize = 6;
const HEAD_DIMENSIONS: usize = 32;
const EPSILON: f32 = 1e-12;

pub struct Bert {
    words: Array2<f32>,
    positions: Array2<f32>,
    /// Every token is in the first segment.
    segment: Array1<f32>,
    norm: LayerNorm,
    layers: Vec<Layer>,
}

struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    intermediate: Linear,
    output: Linear,
    output_norm: LayerNorm,
}

struct Linear {
    /// It has a row for each output.
    weight: Array2<f32>,
    bias: Array1<f32>,
}

struct LayerNorm {
    weight: Array1<f32>,
    bias: Array1<f32>,
}

struct Weights<'a>(SafeTensors<'a>);

impl Weights<'_> {
    fn vector(&self, name: &str) -> anyhow::Result<Array1<f32>> {
        let (numbers, _) = self.0.tensor(name)?.data().as_chunks();
        Ok(numbers.iter().copied().map(f32::from_le_bytes).collect())
    }

    fn matrix(&self, name: &str) -> anyhow::Result<Array2<f32>> {
        let shape = <[usize; 2]>::try_from(self.0.tensor(name)?.shape())?;
        Ok(self.vector(name)?.into_shape_with_order(shape)?)
    }

    fn linear(&self, name: &str) -> anyhow::Result<Linear> {
        Ok(Linear {
            weight: self.matrix(&format!("{name}.weight"))?,
            bias: self.vector(&format!("{name}.bias"))?,
        })
    }

    fn norm(&self, owner: &str) -> anyhow::Result<LayerNorm> {
        Ok(LayerNorm {
            weight: self.vector(&format!("{owner}.LayerNorm.weight"))?,
            bias: self.vector(&format!("{owner}.LayerNorm.bias"))?,
        })
    }

    fn layer(&self, index: usize) -> anyhow::Result<Layer> {
        let name = |part: &str| format!("encoder.layer.{index}.{part}");
        Ok(Layer {
            query: self.linear(&name("attention.self.query"))?,
            key: self.linear(&name("attention.self.key"))?,
            value: self.linear(&name("attention.self.value"))?,
            attention_output: self.linear(&name("attention.output.dense"))?,
            attention_norm: self.norm(&name("attention.output"))?,
            intermediate: self.linear(&name("intermediate.dense"))?,
            output: self.linear(&name("output.dense"))?,
            output_norm: self.norm(&name("output"))?,
        })
    }
}

impl Bert {
    pub fn read(safetensors: &[u8]) -> anyhow::Result<Self> {
        let weights = Weights(SafeTensors::deserialize(safetensors)?);
        let segments = weights.matrix("embeddings.token_type_embeddings.weight")?;
        let layers = (0..LAYERS).map(|index| weights.layer(index));
        Ok(Self {
            words: weights.matrix("embeddings.word_embeddings.weight")?,
            positions: weights.matrix("embeddings.position_embeddings.weight")?,
            segment: segments.row(0).to_owned(),
            norm: weights.norm("embeddings")?,
            layers: layers.collect::<anyhow::Result<_>>()?,
        })
    }

    /// The mean of the tokens' last states, as a unit vector.
    pub fn embed(&self, tokens: &[usize]) -> Vec<f32> {
        let words = self.words.select(Axis(0), tokens);
        let positions = self.positions.slice(s![..tokens.len(), ..]);
        let mut states = self.norm.apply(words + positions + &self.segment);
        for layer in &self.layers {
            states = layer.apply(states);
        }
        let sum = states.sum_axis(Axis(0));
        let length = sum.dot(&sum).sqrt();
        (sum / length).to_vec()
    }
}

impl Layer {
    fn apply(&self, states: Array2<f32>) -> Array2<f32> {
        let attended = self.attention_output.apply(&self.attend(&states));
        let states = self.attention_norm.apply(states + attended);
        let widened = self.intermediate.apply(&states).mapv_into(gelu);
        self.output_norm.apply(states + self.output.apply(&widened))
    }

    fn attend(&self, states: &Array2<f32>) -> Array2<f32> {
        let queries = self.query.apply(states) / (HEAD_DIMENSIONS as f32).sqrt();
        let keys = self.key.apply(states);
        let values = self.value.apply(states);
        let mut attended = Array2::zeros(states.raw_dim());
        for first in (0..DIMENSIONS).step_by(HEAD_DIMENSIONS) {
            let head = s![.., first..first + HEAD_DIMENSIONS];
            let scores = queries.slice(head).dot(&keys.slice(head).t());
            let mixed = softmax(scores).dot(&values.slice(head));
            attended.slice_mut(head).assign(&mixed);
        }
        attended
    }
}

impl Linear {
    fn apply(&self, states: &Array2<f32>) -> Array2<f32> {
        states.dot(&self.weight.t()) + &self.bias
    }
}

impl LayerNorm {
    fn apply(&self, mut states: Array2<f32>) -> Array2<f32> {
        for mut row in states.rows_mut() {
            let mean = row.sum() / DIMENSIONS as f32;
            row -= mean;
            let variance = row.dot(&row) / DIMENSIONS as f32;
            row /= (variance + EPSILON).sqrt();
        }
        states * &self.weight + &self.bias
    }
}

fn softmax(mut scores: Array2<f32>) -> Array2<f32> {
    for mut row in scores.rows_mut() {
        let highest = row.fold(f32::MIN, |highest, score| highest.max(*score));
        row.mapv_inplace(|score| (score - highest).exp());
        let total = row.sum();
        row /= total;
    }
    scores
}

/// The usual approximation by `tanh`, in its form with one exponential.
fn gelu(x: f32) -> f32 {
    x / (1.0 + (-1.595_769 * (x + 0.044_715 * x * x * x)).exp())
}
