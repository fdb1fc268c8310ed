//! Lets a field be written in the forms that people expect: text, a number, a table or a list.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Error, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A value that is written as a string.
pub(crate) trait FromText: Sized {
    fn from_text(text: &str) -> Result<Self, String>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Text<T>(pub(crate) T);

impl<'de, T: FromText> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::from_text(String::deserialize(deserializer)?.trim())
            .map(Self)
            .map_err(Error::custom)
    }
}

/// A list, or one value in place of a list of one.
#[derive(Clone, PartialEq)]
pub(crate) struct List<T>(pub(crate) Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany<T>(PhantomData<T>);

        fn one<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
            value: D,
        ) -> Result<Vec<T>, D::Error> {
            T::deserialize(value).map(|one| vec![one])
        }

        impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a value or a list of values")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
                one(text.into_deserializer())
            }

            fn visit_i64<E: Error>(self, number: i64) -> Result<Vec<T>, E> {
                one(number.into_deserializer())
            }

            fn visit_u64<E: Error>(self, number: u64) -> Result<Vec<T>, E> {
                one(number.into_deserializer())
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
                one(MapAccessDeserializer::new(table))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list))
            }
        }

        deserializer
            .deserialize_any(OneOrMany(PhantomData))
            .map(Self)
    }
}

/// A value that can be written in more than one form.
pub(crate) trait Flexible: Sized {
    const EXPECTED: &'static str;
    /// The fields of its form as a table.
    type Table: for<'de> Deserialize<'de>;

    fn from_text(_: &str) -> Option<Result<Self, String>> {
        None
    }

    fn from_number(_: u64) -> Option<Result<Self, String>> {
        None
    }

    fn from_table(_: Self::Table) -> Option<Result<Self, String>> {
        None
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct AnyForm<T>(pub(crate) T);

impl<'de, T: Flexible> Deserialize<'de> for AnyForm<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Forms<T>(PhantomData<T>);

        fn finish<T: Flexible, E: Error>(
            form: &str,
            value: Option<Result<T, String>>,
        ) -> Result<T, E> {
            let wrong_form = || Err(format!("this is {form}, but must be {}", T::EXPECTED));
            value.unwrap_or_else(wrong_form).map_err(E::custom)
        }

        impl<'de, T: Flexible> Visitor<'de> for Forms<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(T::EXPECTED)
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
                finish("a string", T::from_text(text.trim()))
            }

            fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
                finish("a number", T::from_number(number))
            }

            fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
                self.visit_u64(
                    number
                        .try_into()
                        .map_err(|_| E::custom(format!("{number} is negative")))?,
                )
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<T, A::Error> {
                finish(
                    "a table",
                    T::from_table(Deserialize::deserialize(MapAccessDeserializer::new(table))?),
                )
            }
        }

        deserializer.deserialize_any(Forms(PhantomData)).map(Self)
    }
}
