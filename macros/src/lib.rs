//! The `#[to_static]` attribute, which the crate `polyreme` documents.
//!
//! Each `if` and loop stays Rust control flow, with calls between its parts. Those either let it run as written, or
//! open and close the blocks of a program and swap the variables that it assigns for the blocks' arguments and results.

mod assigned;
mod condition;
mod convert;
mod jumps;

use proc_macro::TokenStream;
use quote::ToTokens;
use syn::{ItemFn, ReturnType, parse_macro_input};

#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn to_static(arguments: TokenStream, item: TokenStream) -> TokenStream {
    parse_macro_input!(arguments as syn::parse::Nothing);
    let mut function = parse_macro_input!(item as ItemFn);
    if let ReturnType::Default = function.sig.output {
        let error = syn::Error::new_spanned(
            &function.sig,
            "`#[to_static]` needs a function that returns a `Result`, because recording can fail",
        );
        return error.into_compile_error().into();
    }
    convert::function(&mut function);
    function.into_token_stream().into()
}
