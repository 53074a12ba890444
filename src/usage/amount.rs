//! What a call uses up of a spending limit: money, and calls.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Index, IndexMut, Sub, SubAssign};

use crate::config::Money;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// In the units of [`Money`].
    Money,
    Calls,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Amount([i64; 2]);

impl Amount {
    pub const ZERO: Self = Self([0; 2]);

    pub fn new(money: Money, calls: i64) -> Self {
        Self([money.0, calls])
    }

    pub fn of_each(amount: impl Fn(Unit) -> i64) -> Self {
        Self([amount(Unit::Money), amount(Unit::Calls)])
    }

    pub fn money(self) -> Money {
        Money(self[Unit::Money])
    }

    pub fn calls(self) -> i64 {
        self[Unit::Calls]
    }

    pub fn is_zero(self) -> bool {
        self == Self::ZERO
    }

    /// Whether it is at least `other` in both units.
    pub fn covers(self, other: Self) -> bool {
        self.money() >= other.money() && self.calls() >= other.calls()
    }

    /// In each unit.
    pub fn min(self, other: Self) -> Self {
        Self::of_each(|unit| self[unit].min(other[unit]))
    }

    pub fn at_least_zero(self) -> Self {
        Self::of_each(|unit| self[unit].max(0))
    }

    /// Rounded down.
    pub fn divided_by(self, divisor: u32) -> Self {
        Self::of_each(|unit| self[unit] / i64::from(divisor))
    }
}

impl Index<Unit> for Amount {
    type Output = i64;

    fn index(&self, unit: Unit) -> &i64 {
        &self.0[unit as usize]
    }
}

impl IndexMut<Unit> for Amount {
    fn index_mut(&mut self, unit: Unit) -> &mut i64 {
        &mut self.0[unit as usize]
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::of_each(|unit| self[unit] + other[unit])
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::of_each(|unit| self[unit] - other[unit])
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}
