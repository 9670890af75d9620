//! The variables of one place: where each one's value is, which part of it, and in which forms kernels read it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use crate::accelerator::Allocation;
use crate::crew::Crew;
use crate::device::Device;
use crate::ir::{Form, Part, Type, Variable};
use crate::{Array, Deferred, Result, bail, ensure, error, evaluate};

/// Variables by name.
#[derive(Default)]
pub struct Store(BTreeMap<String, Held>);

struct Held {
    content: Content,
    /// Which elements it is, unless it is all.
    part: Option<Part>,
    /// What has been made of its present value for kernels, by [`Form::name`]. A weight that is only read so stays
    /// deferred, and takes no other memory.
    forms: BTreeMap<String, Content>,
}

enum Content {
    /// No run has needed it yet.
    Deferred(Deferred),
    Host {
        array: Array,
        /// Where it was on an accelerator. It goes there again, because captured launches hold that address.
        room: Option<Resident>,
    },
    Resident(Resident),
}

/// In an accelerator's memory.
struct Resident {
    ty: Type,
    memory: Box<dyn Allocation>,
    device: Arc<dyn Device>,
}

impl Resident {
    fn suits(&self, ty: &Type, device: &Arc<dyn Device>) -> bool {
        self.ty == *ty && Arc::ptr_eq(&self.device, device)
    }

    fn download(&self) -> Result<Array> {
        let accelerator = self.device.accelerator().expect("it has uploaded it");
        let mut array = Array::zeros(self.ty.dtype, &self.ty.shape.sizes())?;
        let target = array.bytes_mut()?.as_mut_ptr();
        // SAFETY: both have the variable's size, and no run is under way.
        unsafe { accelerator.copy_now(self.memory.address(), target, self.ty.bytes(), &mut || Ok(())) }?;
        Ok(array)
    }
}

impl Content {
    fn ty(&self) -> Type {
        match self {
            Self::Deferred(deferred) => deferred.ty.clone(),
            Self::Host { array, .. } => array.ty(),
            Self::Resident(resident) => resident.ty.clone(),
        }
    }

    fn value(&self) -> Result<Array> {
        match self {
            Self::Deferred(deferred) => deferred.make(),
            Self::Host { array, .. } => Ok(array.clone()),
            Self::Resident(resident) => resident.download(),
        }
    }

    /// A copy that later runs leave alone.
    fn snapshot(&self) -> Result<Self> {
        match self {
            Self::Deferred(deferred) => Ok(Self::Deferred(deferred.clone())),
            _ => Ok(Self::Host { array: self.value()?, room: None }),
        }
    }

    fn put_on_host(&mut self, array: Array) {
        let old = std::mem::replace(self, Self::Host { array, room: None });
        if let (Self::Host { room: Some(old), .. } | Self::Resident(old), Self::Host { room, .. }) = (old, self) {
            *room = Some(old);
        }
    }

    fn on_host(&mut self) -> Result<&mut Array> {
        if !matches!(self, Self::Host { .. }) {
            let array = self.value()?;
            self.put_on_host(array);
        }
        let Self::Host { array, .. } = self else { unreachable!("just put there") };
        Ok(array)
    }

    fn is_resident(&self, ty: &Type, device: Option<&Arc<dyn Device>>) -> bool {
        matches!((self, device), (Self::Resident(resident), Some(device)) if resident.suits(ty, device))
    }
}

impl Held {
    fn new(content: Content) -> Self {
        Self { content, part: None, forms: BTreeMap::new() }
    }

    /// Keeps only a part of what is the whole so far.
    fn cut(&mut self, name: &str, part: &Part) -> Result<()> {
        let ty = self.content.ty();
        ensure!(ty == part.whole, Invalid, "the variable {name:?} must be {}, but the scope holds {ty}", part.whole);
        if let Content::Deferred(deferred) = &mut self.content {
            *deferred = deferred.clone().part(part.clone());
        } else {
            let array = self.content.on_host()?;
            *array = part.cut(array)?;
        }
        self.forms.clear();
        self.part = Some(part.clone());
        Ok(())
    }
}

impl Store {
    /// A variable's value. A clone of it is a snapshot, which later runs leave alone.
    pub fn get(&self, name: &str) -> Result<Option<Array>> {
        self.0.get(name).map(|held| held.content.value()).transpose()
    }

    /// Which part of a variable [`Self::get`] gives, unless it is all.
    pub fn part(&self, name: &str) -> Option<&Part> {
        self.0.get(name)?.part.as_ref()
    }

    /// The type of what it holds of each variable.
    pub fn types(&self) -> BTreeMap<&str, Type> {
        self.0.iter().map(|(name, held)| (name.as_str(), held.content.ty())).collect()
    }

    /// Sets a variable.
    pub fn set(&mut self, name: &str, value: Array) {
        if let Some(held) = self.0.get_mut(name) {
            held.content.put_on_host(value);
            held.part = None;
            held.forms.clear();
        } else {
            self.0.insert(name.to_owned(), Held::new(Content::Host { array: value, room: None }));
        }
    }

    /// Sets a variable to what is made when a run first uses it here.
    pub fn defer(&mut self, name: &str, value: Deferred) {
        self.0.insert(name.to_owned(), Held::new(Content::Deferred(value)));
    }

    /// Removes the variables whose names are not `wanted`, and frees the forms of the others.
    pub fn retain(&mut self, wanted: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| wanted(name));
        self.0.values_mut().for_each(|held| held.forms.clear());
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// A copy that later runs leave alone.
    pub(crate) fn snapshot(&self) -> Result<Self> {
        let copy = |(name, held): (&String, &Held)| {
            let forms = held.forms.iter().map(|(name, form)| Ok((name.clone(), form.snapshot()?)));
            let forms = forms.collect::<Result<_>>()?;
            Ok((name.clone(), Held { content: held.content.snapshot()?, part: held.part.clone(), forms }))
        };
        self.0.iter().map(copy).collect::<Result<_>>().map(Self)
    }

    /// Keeps what is in the host's memory from ever being freed.
    pub(crate) fn leak(&self) {
        for content in self.0.values().flat_map(|held| held.forms.values().chain([&held.content])) {
            if let Content::Host { array, .. } = content {
                std::mem::forget(array.clone());
            }
        }
    }
}

/// What a run needs of a variable.
#[derive(Clone, Copy)]
pub(crate) struct Need<'a> {
    pub variable: &'a Variable,
    /// Whether the value from before the run can matter.
    pub needs_value: bool,
    pub is_written: bool,
}

/// What engines ask for. Once a variable has been provided, none of this allocates.
impl Store {
    /// Has a crew make the first values of variables that a run on the host writes.
    ///
    /// Zeros are written too. A fresh page that is first read and then written faults twice, and interrupts all threads.
    pub(crate) fn make_written<'a>(
        &mut self,
        variables: impl Iterator<Item = &'a Variable>,
        crew: &Crew,
    ) -> Result<()> {
        struct Pending<'a> {
            variable: &'a Variable,
            deferred: Deferred,
            made: OnceLock<Result<Array>>,
        }
        let mut pending = Vec::new();
        for variable in variables {
            let Some(Held { content: Content::Deferred(whole), part: None, .. }) = self.0.get(&variable.name) else {
                continue;
            };
            let deferred = match &variable.part {
                None => whole.clone(),
                Some(part) if whole.is_zeros && whole.ty == part.whole => whole.clone().part(part.clone()),
                // Cutting one may take the whole for a moment, so those are made one at a time.
                Some(_) => continue,
            };
            pending.push(Pending { variable, deferred, made: OnceLock::new() });
        }
        if pending.is_empty() {
            return Ok(());
        }

        let make = |deferred: &Deferred| {
            let mut array = deferred.make()?;
            if deferred.is_zeros {
                std::hint::black_box(array.bytes_mut()?).fill(0);
            }
            Ok(array)
        };
        crew.lead(|workers| workers.each(pending.len(), |at| _ = pending[at].made.set(make(&pending[at].deferred))));
        for Pending { variable, made, .. } in pending {
            let array = made.into_inner().expect("each has had its turn")?;
            let held = Held { part: variable.part.clone(), ..Held::new(Content::Host { array, room: None }) };
            self.0.insert(variable.name.clone(), held);
        }
        Ok(())
    }

    /// Makes sure that it has the variable as the program declares it. It may stay where it is on `streamed_on`.
    pub(crate) fn provide(
        &mut self,
        need: Need,
        host: &dyn Device,
        streamed_on: Option<&Arc<dyn Device>>,
    ) -> Result<()> {
        let Variable { name, ty, part, form, .. } = need.variable;
        let blank = || Array::zeros(ty.dtype, &ty.shape.sizes());
        if !need.needs_value && self.0.get(name).is_none_or(|held| held.part.is_some() && part.is_none()) {
            self.defer(name, Deferred::zeros(part.as_ref().map_or(ty, |part| &part.whole).clone()));
        }
        let missing =
            || error!(Invalid, "the variable {name:?} has no value; run the start-up program first, or feed it");
        let held = self.0.get_mut(name).ok_or_else(missing)?;
        match (&held.part, part) {
            (own, wanted) if own == wanted => {}
            (None, Some(part)) => held.cut(name, part)?,
            _ => bail!(
                Invalid,
                "another program has shared the variable {name:?} out otherwise; get it from the scope and set it again"
            ),
        }
        if let Some(form) = form {
            let content = held.form(name, form, host)?;
            if !content.is_resident(ty, streamed_on) {
                content.on_host()?;
            }
            return Ok(());
        }
        if need.is_written {
            held.forms.clear();
        }
        if held.content.is_resident(ty, streamed_on) {
            return Ok(());
        }
        let array = held.content.on_host()?;
        if !array.is_of(ty) {
            ensure!(
                !need.needs_value,
                Invalid,
                "the variable {name:?} must be {ty}, but the scope holds {}",
                array.ty()
            );
            *array = blank()?;
        }
        Ok(())
    }

    /// What a program reads of a variable that has been provided.
    fn content(&mut self, variable: &Variable) -> &mut Content {
        let held = self.0.get_mut(&variable.name).expect("provided before the run");
        match &variable.form {
            Some(form) => held.forms.get_mut(&form.name).expect("provided before the run"),
            None => &mut held.content,
        }
    }

    /// A variable that has been provided for a run on the host.
    pub(crate) fn array(&mut self, variable: &Variable) -> &mut Array {
        let Content::Host { array, .. } = self.content(variable) else { unreachable!("provided before the run") };
        array
    }

    /// Moves a variable that has been provided to an accelerator, and gives its address there.
    pub(crate) fn reside(&mut self, variable: &Variable, device: &Arc<dyn Device>) -> Result<*mut u8> {
        let content = self.content(variable);
        if let Content::Host { array, room } = content {
            let accelerator = device.accelerator().expect("only an accelerator has its own memory");
            let ty = array.ty();
            let memory = match room.take().filter(|room| room.suits(&ty, device)) {
                Some(room) => room.memory,
                None => accelerator.allocate(ty.bytes(), false)?,
            };
            // SAFETY: both have the variable's size, and no run is under way.
            unsafe { accelerator.copy_now(array.bytes().as_ptr(), memory.address(), ty.bytes(), &mut || Ok(())) }?;
            *content = Content::Resident(Resident { ty, memory, device: device.clone() });
        }
        let Content::Resident(resident) = content else { unreachable!("provided before the run") };
        Ok(resident.memory.address())
    }
}

impl Held {
    fn form(&mut self, name: &str, form: &Form, host: &dyn Device) -> Result<&mut Content> {
        if !self.forms.contains_key(&form.name) {
            let made = evaluate(host, &*form.op, &[self.content.value()?]);
            let mut outputs =
                made.map_err(|error| error.context(format!("cannot prepare the frozen weight {name:?}")))?;
            self.forms.insert(form.name.clone(), Content::Host { array: outputs.remove(0), room: None });
        }
        Ok(self.forms.get_mut(&form.name).expect("it is there now"))
    }
}
