"""What a compiled loop does to Python's objects, in LLVM assembly. It holds the GIL, and calls Python's C API.

A *root* is a word of the state block that owns a reference. The fields of an array are NumPy's public `PyArrayObject`.
"""

HEADER = object.__basicsize__  # bytes before an object's own fields, of which the last eight are its type
DATA, RANK, SHAPE, STRIDES, BASE, DTYPE, FLAGS, WEAK_REFERENCES = (HEADER + 8 * word for word in range(8))
WRITEABLE, ALIGNED = 0x400, 0x100
CACHED_ARRAYS = 16  # roots in one cache

_HOLD = """
define internal void @hold(i64 %root, i64 %new) noinline nounwind {
  %at = inttoptr i64 %root to ptr
  %old = load i64, ptr %at
  %same = icmp eq i64 %old, %new
  br i1 %same, label %done, label %change
change:
  store i64 %new, ptr %at
  call void @Py_IncRef(i64 %new)
  call void @Py_DecRef(i64 %old)
  br label %done
done:
  ret void
}

define internal void @take(i64 %root, i64 %new) noinline nounwind {
  %at = inttoptr i64 %root to ptr
  %old = load i64, ptr %at
  store i64 %new, ptr %at
  call void @Py_DecRef(i64 %old)
  ret void
}

define void @release(i64 %roots, i64 %count) nounwind {
entry:
  br label %next
next:
  %n = phi i64 [0, %entry], [%following, %drop]
  %more = icmp slt i64 %n, %count
  br i1 %more, label %drop, label %done
drop:
  %offset = shl i64 %n, 3
  %root = add i64 %roots, %offset
  call void @take(i64 %root, i64 0)
  %following = add i64 %n, 1
  br label %next
done:
  ret void
}
"""

# An array of the cache that nothing else refers to is used again, if it still is as it was made. Otherwise the maker
# is called with the shape and the dtype. The root gets the array, and the result is 0 if there was no memory.
_ALLOCATE = f"""
define internal i64 @allocate(i64 %root, i64 %cache, i64 %maker, i64 %dtype, i64 %shape, i64 %rank) noinline nounwind {{
entry:
  %arrays = inttoptr i64 %cache to ptr
  %wanted = inttoptr i64 %shape to ptr
  call void @take(i64 %root, i64 0)
  br label %look
look:
  %n = phi i64 [0, %entry], [%following, %onward]
  %place = getelementptr i64, ptr %arrays, i64 %n
  %found = load i64, ptr %place
  %empty = icmp eq i64 %found, 0
  br i1 %empty, label %make, label %count
count:
  %array = inttoptr i64 %found to ptr
  %holders = load i32, ptr %array
  %free = icmp eq i32 %holders, 1
  br i1 %free, label %examine, label %onward
onward:
  %following = add i64 %n, 1
  %more = icmp ult i64 %following, {CACHED_ARRAYS}
  br i1 %more, label %look, label %make
examine:
  %rank.at = getelementptr i8, ptr %array, i64 {RANK}
  %dtype.at = getelementptr i8, ptr %array, i64 {DTYPE}
  %flags.at = getelementptr i8, ptr %array, i64 {FLAGS}
  %weak.at = getelementptr i8, ptr %array, i64 {WEAK_REFERENCES}
  %shape.at = getelementptr i8, ptr %array, i64 {SHAPE}
  %its.rank = load i32, ptr %rank.at
  %its.dtype = load i64, ptr %dtype.at
  %its.flags = load i32, ptr %flags.at
  %its.weak = load i64, ptr %weak.at
  %its.shape = load ptr, ptr %shape.at
  %wide = zext i32 %its.rank to i64
  %writes = and i32 %its.flags, {WRITEABLE}
  %a = icmp eq i64 %wide, %rank
  %b = icmp eq i64 %its.dtype, %dtype
  %c = icmp ne i32 %writes, 0
  %d = icmp eq i64 %its.weak, 0
  %ab = and i1 %a, %b
  %cd = and i1 %c, %d
  %alike = and i1 %ab, %cd
  br i1 %alike, label %compare, label %make
compare:
  %axis = phi i64 [0, %examine], [%later, %same]
  %wanted.at = getelementptr i64, ptr %wanted, i64 %axis
  %its.at = getelementptr i64, ptr %its.shape, i64 %axis
  %extent = load i64, ptr %wanted.at
  %its = load i64, ptr %its.at
  %equal = icmp eq i64 %extent, %its
  br i1 %equal, label %same, label %make
same:
  %later = add i64 %axis, 1
  %left = icmp ult i64 %later, %rank
  br i1 %left, label %compare, label %reuse
reuse:
  call void @hold(i64 %root, i64 %found)
  ret i64 %found
make:
  %slot = ptrtoint ptr %place to i64
  call void @take(i64 %slot, i64 0)
  %tuple = call i64 @PyTuple_New(i64 %rank)
  br label %fill
fill:
  %k = phi i64 [0, %make], [%k.next, %fill]
  %k.at = getelementptr i64, ptr %wanted, i64 %k
  %k.extent = load i64, ptr %k.at
  %k.object = call i64 @PyLong_FromLongLong(i64 %k.extent)
  call i32 @PyTuple_SetItem(i64 %tuple, i64 %k, i64 %k.object)
  %k.next = add i64 %k, 1
  %k.more = icmp ult i64 %k.next, %rank
  br i1 %k.more, label %fill, label %call
call:
  %made = call i64 (i64, ...) @PyObject_CallFunctionObjArgs(i64 %maker, i64 %tuple, i64 %dtype, i64 0)
  call void @Py_DecRef(i64 %tuple)
  call void @PyErr_Clear()
  store i64 %made, ptr %place
  call void @hold(i64 %root, i64 %made)
  ret i64 %made
}}
"""

OBJECT_FUNCTIONS = _HOLD + _ALLOCATE
OWN_FUNCTIONS = ("hold", "take", "allocate")
DECLARATIONS = (
    "declare void @Py_IncRef(i64)",
    "declare void @Py_DecRef(i64)",
    "declare void @PyErr_Clear()",
    "declare i64 @PyTuple_New(i64)",
    "declare i32 @PyTuple_SetItem(i64, i64, i64)",
    "declare i64 @PyLong_FromLongLong(i64)",
    "declare i64 @PyObject_CallFunctionObjArgs(i64, ...)",
)
